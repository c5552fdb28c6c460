"""Blocks as text, Markdown, HTML and CSV. Nothing here computes."""
