"""Small pieces of the sentences in results."""

from collections.abc import Sequence


def count(number: int, noun: str) -> str:
    ending = "" if number == 1 else "es" if noun.endswith(("s", "tch")) else "s"
    return f"{number:,} {noun}{ending}"


def listed(names: Sequence[str], most: int = 4) -> str:
    """As in "a, b, c, d and 3 more"."""
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
