"""Small pieces of the sentences in results."""

import difflib
from collections.abc import Iterable, Sequence


def count(number: int, noun: str) -> str:
    ending = "" if number == 1 else "es" if noun.endswith(("s", "tch")) else "s"
    return f"{number:,} {noun}{ending}"


def gpu_label(gpu: str, world_size: int | None) -> str:
    """As in "8 x h100", or the name alone for a plain process."""
    return f"{world_size} x {gpu}" if world_size else gpu


def listed(names: Sequence[str], most: int = 4) -> str:
    """As in "a, b, c, d and 3 more"."""
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the closest choices, with a leading space, or nothing."""
    close = difflib.get_close_matches(word, list(choices), n=3)
    return f" Did you mean {' or '.join(close)}?" if close else ""
