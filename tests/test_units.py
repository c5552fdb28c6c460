import contextlib
import math
import random

import pytest

from trainprobe.errors import UsageError
from trainprobe.units import (
    format_duration,
    format_size,
    parse_duration,
    parse_fraction,
    parse_size,
)

MIB, GIB = 2**20, 2**30


@pytest.mark.parametrize(
    ("parse", "typed", "value"),
    [
        (parse_size, "16GiB", 16 * GIB),
        (parse_size, " 16\u00a0GIB\r\n", 16 * GIB),
        (parse_size, "16 gb", 16 * 10**9),
        (parse_size, "512M", 512 * MIB),
        (parse_size, ".5Gi", 512 * MIB),
        (parse_size, "0 B", 0),
        (parse_size, "16e9", 16 * 10**9),
        (parse_size, 16 * GIB, 16 * GIB),
        (parse_duration, "25m", 1500),
        (parse_duration, "25 MIN", 1500),
        (parse_duration, "1h30m", 5400),
        (parse_duration, "1 hour and 30 minutes", 5400),
        (parse_duration, "1.5h", 5400),
        (parse_duration, "01:30:00", 5400),
        (parse_duration, "1-12:00:00", 129600),
        (parse_duration, "1-12:30", 131400),
        (parse_duration, "2-0", 172800),
        (parse_duration, "90s", 90),
        (parse_duration, "90", 90),
        (parse_duration, 1e-5, 1e-5),
        (parse_duration, "5\u00b5s", 5e-6),
        (parse_fraction, "10%", 0.1),
        (parse_fraction, "0.5 %", 0.005),
        (parse_fraction, 0.1, 0.1),
        (parse_fraction, 0, 0),
    ],
)
def test_reads(parse, typed, value) -> None:
    assert parse(typed) == value


@pytest.mark.parametrize(
    ("parse", "typed", "message"),
    [
        (parse_size, "16", "Did you mean 16GiB"),
        (parse_size, 15360, "Did you mean 15360MiB"),
        (parse_size, "1,500MiB", "comma"),
        (parse_size, "16 gigs of it", "not a size"),
        (parse_duration, "1:30", "1h30m or 1m30s"),
        (parse_duration, "1h30", "not a duration"),
        (parse_duration, "30m1h", "not a duration"),
        (parse_duration, "1:90:00", "not a duration"),
        (parse_fraction, "10", "Did you mean 10%"),
        (parse_fraction, "101%", "more than the whole"),
    ],
)
def test_refuses_with_a_hint(parse, typed, message) -> None:
    with pytest.raises(UsageError, match=message):
        parse(typed)


@pytest.mark.parametrize("parse", [parse_size, parse_duration, parse_fraction])
def test_nonsense_is_a_usage_error(parse) -> None:
    for typed in ("", "-1", "-5m", -0.5, math.nan, math.inf, "1e999", "9" * 5000, True, None):
        with pytest.raises(UsageError):
            parse(typed)
    rng = random.Random(0)
    for _ in range(3000):
        with contextlib.suppress(UsageError):
            typed = "".join(rng.choices("0159.:-,e%hmsgib _\u0663", k=rng.randint(1, 7)))
            assert 0 <= parse(typed) < math.inf


@pytest.mark.parametrize(
    ("write", "value", "text"),
    [
        (format_size, 0, "0 B"),
        (format_size, 1536, "1.5 KiB"),
        (format_size, 512 * MIB, "512 MiB"),
        (format_size, 1000 * MIB, "1000 MiB"),
        (format_size, GIB - 1, "1.00 GiB"),
        (format_size, int(9.07 * GIB), "9.07 GiB"),
        (format_size, -20 * MIB, "-20 MiB"),
        (format_size, 2048 * GIB, "2.00 TiB"),
        (format_duration, 0, "0 s"),
        (format_duration, 8.5e-6, "8.5 us"),
        (format_duration, 0.01234, "12.3 ms"),
        (format_duration, 0.9999, "1 s"),
        (format_duration, 59.99, "1 min"),
        (format_duration, 90, "1 min 30 s"),
        (format_duration, 3599.9, "1 h"),
        (format_duration, 5400, "1 h 30 min"),
        (format_duration, 129600, "1 d 12 h"),
    ],
)
def test_writes(write, value, text) -> None:
    assert write(value) == text


def test_what_is_written_reads_back() -> None:
    rng = random.Random(0)
    for _ in range(1000):
        size, seconds = int(10 ** rng.uniform(0, 14)), 10 ** rng.uniform(-7, 8)
        assert parse_size(format_size(size)) == pytest.approx(size, rel=0.006)
        assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.021)
