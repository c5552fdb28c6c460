"""One module for each library with operators of its own. All of them load without torch.

What replaces a library's native code in the worker is in `stand_ins`.
"""
