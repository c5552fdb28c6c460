"""One module for each library with operators of its own. All of them load without torch."""
