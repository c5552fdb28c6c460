"""The errors that trainprobe raises on purpose."""


class UsageError(ValueError):
    """Bad input. The message names the cause and the next step; the command exits with 2."""


class Bug(Exception):
    """A fault in trainprobe, not in the program. It is raised from the original error."""
