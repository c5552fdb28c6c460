"""Sizes, durations, fractions and counts: read as people type them, written to be read."""

import math
import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction

from trainprobe.errors import UsageError

Counts = int | str | Sequence[int] | None

_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]{1,2})?"
_LONGEST = 100  # characters; no quantity is longer, and it bounds the arithmetic
_SMALLEST_BARE_SIZE = 1 << 20  # below this, a number without a unit was hardly meant as bytes

# GB is decimal, as in accelerate's max_memory; a lone G is binary, as in SLURM and Docker.
_BYTES = {"b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS = {
    name: seconds
    for names, seconds in (
        ("w week weeks", Fraction(7 * 86400)),
        ("d day days", Fraction(86400)),
        ("h hr hrs hour hours", Fraction(3600)),
        ("m min mins minute minutes", Fraction(60)),
        ("s sec secs second seconds", Fraction(1)),
        ("ms", Fraction(1, 10**3)),
        ("us \N{GREEK SMALL LETTER MU}s", Fraction(1, 10**6)),
    )
    for name in names.split()
}


def parse_size(value: str | int) -> int:
    """Bytes from "16GiB", "16 gb" or "512M". GiB and G are 2**30 bytes; GB is 10**9."""
    text = _tidy(value, "size", "16GiB")
    match = re.fullmatch(rf"({_NUMBER}) ?([a-z]*)", text)
    if match is None or (match[2] and match[2] not in _BYTES):
        raise UsageError(f"{value!r} is not a size. Write it like 16GiB or 512MiB.")
    number, unit = Fraction(match[1]), match[2]
    if not unit and number < _SMALLEST_BARE_SIZE:
        likely = "GiB" if number < 512 else "MiB"
        raise UsageError(f"The size {value!r} needs a unit. Did you mean {match[1]}{likely}?")
    return int(number * _BYTES.get(unit, 1))


def format_size(size: int) -> str:
    """Such as "9.07 GiB", "512 MiB" or "8.12 MiB"."""
    if abs(size) < 1024:
        return f"{size:.0f} B"
    for power, unit in ((1, "KiB"), (2, "MiB")):
        amount = size / 1024**power
        if abs(amount) < 1023.5:
            return f"{_three_digits(amount)} {unit}"
    gib = size / 1024**3
    return f"{gib:.2f} GiB" if abs(gib) < 1023.995 else f"{gib / 1024:.2f} TiB"


def parse_duration(value: str | float) -> float:
    """Seconds from "25m", "1h30m", "1.5h", "01:30:00", SLURM's "1-12:00:00", or a number."""
    text = _tidy(value, "duration", "25m")
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if re.fullmatch(r"[0-9]+:[0-9]+", text):
        first, second = text.split(":")
        raise UsageError(
            f"{value!r} could be hours or minutes. Write {first}h{second}m or {first}m{second}s."
        )
    seconds = _from_clock(text) if re.fullmatch(r"[-0-9:.]+", text) else _from_words(text)
    if seconds is None:
        raise UsageError(f"{value!r} is not a duration. Write it like 90s, 25m, 1h30m or 01:30:00.")
    return float(seconds)


def format_duration(seconds: float) -> str:
    """Such as "850 us", "12.3 ms", "4.2 s", "25 min", "1 h 30 min" or "2 d 4 h"."""
    if not math.isfinite(seconds):
        return "unknown"
    if seconds <= 0:
        return f"-{format_duration(-seconds)}" if seconds else "0 s"
    for unit, scale, below in (("us", 1e6, 999.5), ("ms", 1e3, 999.5), ("s", 1, 59.95)):
        if seconds * scale < below:
            return f"{_three_digits(seconds * scale)} {unit}"
    for major, minor, step, per_major, below in (
        ("min", "s", 1, 60, 60),
        ("h", "min", 60, 60, 24),
        ("d", "h", 3600, 24, math.inf),
    ):
        whole, rest = divmod(round(seconds / step), per_major)
        if whole < below:
            return f"{whole} {major} {rest} {minor}" if rest else f"{whole} {major}"
    raise AssertionError("days have no upper bound")


def parse_fraction(value: str | float) -> float:
    """A share from 0 to 1, from "10%" or 0.1."""
    match = re.fullmatch(rf"({_NUMBER}) ?(%?)", _tidy(value, "fraction", "10%"))
    if match is None:
        raise UsageError(f"{value!r} is not a fraction. Write it like 10% or 0.1.")
    share = Fraction(match[1]) / (100 if match[2] else 1)
    if share > 1:
        hint = f"Did you mean {match[1]}%?" if not match[2] and share <= 100 else "Try 10%."
        raise UsageError(f"{value!r} is more than the whole. {hint}")
    return float(share)


def parse_counts(
    option: str, value: object, example: str, least: int = 1, digits: int = 9
) -> tuple[int, ...]:
    """Whole numbers from "2,4,8", a list or one number, in their order and without repeats."""
    items = value.split(",") if isinstance(value, str) else value
    texts = [
        str(n).strip().replace("_", "") for n in (items if isinstance(items, Sequence) else [items])
    ]
    if not texts or not all(t.isdecimal() and len(t) <= digits and int(t) >= least for t in texts):
        bound = "above 0" if least == 1 else f"from {least}"
        raise UsageError(
            f"{option} takes whole numbers {bound}, not {value!r}. Pass {option} {example}."
        )
    return tuple(dict.fromkeys(map(int, texts)))


def _tidy(value: object, kind: str, example: str) -> str:
    """Lower case, with plain digits and single spaces."""
    text = unicodedata.normalize("NFKC", str(value)).replace("\ufeff", "")
    text = " ".join(text.lower().split())
    if len(text) > _LONGEST:
        raise UsageError(f"That is too long for a {kind}. Write it like {example}.")
    if re.match(r"[-\N{MINUS SIGN}] ?[0-9.]", text):
        raise UsageError(f"A {kind} cannot be negative: {value!r}. Write it like {example}.")
    if re.search(r"[0-9],[0-9]", text):
        raise UsageError(
            f"The comma in {value!r} is ambiguous. Use a point for decimals, and no separators."
        )
    return re.sub(r"(?<=[0-9])_(?=[0-9])", "", text)


def _three_digits(number: float) -> str:
    return f"{number:.0f}" if abs(number) >= 100 else f"{number:.3g}"


def _from_clock(text: str) -> Fraction | None:
    """Read H:M:S, or SLURM's D-H, D-H:M and D-H:M:S."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::([0-5]?\d)(?::([0-5]?\d(?:\.\d+)?))?)?", text)
    if match is None:
        return None
    days, hours, minutes, seconds = (Fraction(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _from_words(text: str) -> Fraction | None:
    """Read numbers with units, each unit smaller than the last."""
    part = re.compile(rf"({_NUMBER}) ?([^\W\d]+)(?:,? and |,? ?)")
    total, position, previous = Fraction(0), 0, None
    while match := part.match(text, position):
        unit = _SECONDS.get(match[2])
        if unit is None or (previous is not None and unit >= previous):
            return None
        total += Fraction(match[1]) * unit
        position, previous = match.end(), unit
    return total if position == len(text) > 0 else None


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
