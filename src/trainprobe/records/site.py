"""A place in the program."""

from typing import NamedTuple


class Site(NamedTuple):
    """A line of source code."""

    file: str
    line: int
    function: str = ""
    stack: tuple["Site", ...] = ()  # innermost first, libraries included; only for --snapshot
    within: str = ""  # the line of the library that it was running, other than torch

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"
