"""Renderings of a result. Nothing here computes."""
