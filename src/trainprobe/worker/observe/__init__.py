"""Follows a running program: its phases, and what holds memory."""
