"""Watches a running program, and shortens what only repeats."""
