"""Decides which calls have been seen, and skips them. Only for the virtual GPU."""
