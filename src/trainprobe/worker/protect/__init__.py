"""Keeps the user's files untouched while their program runs."""
