"""The one error that trainprobe raises on purpose."""


class UsageError(ValueError):
    """Bad input. The message names the cause and the next step; the command exits with 2."""
