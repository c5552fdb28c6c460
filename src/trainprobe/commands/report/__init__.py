"""Saved results, shown again or compared."""
