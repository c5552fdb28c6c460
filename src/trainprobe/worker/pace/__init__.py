"""Shortens what only repeats in a running program."""
