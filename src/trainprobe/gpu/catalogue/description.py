"""A GPU from a table of TOML keys. The catalogue and users' files share this format."""

import difflib
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from trainprobe.errors import UsageError
from trainprobe.gpu.catalogue.measurements import read_timings, read_workspaces
from trainprobe.records.gpu import Gpu
from trainprobe.units import format_size, parse_duration, parse_size


def _text(value: object) -> str:
    text = " ".join(value.split()) if isinstance(value, str) else ""
    if not text or re.search(r"[\x00-\x1f\x7f-\x9f]", text):
        raise UsageError(f"{value!r} is not a name. Write one line of text in quotes.")
    return text


def _positive(value: object) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 < number < 1e9:
        raise UsageError(f"{value!r} is not a plausible number above zero.")
    return number


def _count(value: object) -> int:
    number = _positive(value)
    if not number.is_integer():
        raise UsageError(f"{value!r} is not a whole number.")
    return int(number)


def _capability(value: object) -> tuple[int, int]:
    text = ".".join(map(str, value)) if isinstance(value, list) else str(value).strip().lower()
    match = re.fullmatch(r"([1-9][0-9]?)\.([0-9])|sm_?([1-9][0-9]?)([0-9])", text)
    if match is None:
        raise UsageError(f'{value!r} is not a compute capability. Write it like "8.6".')
    major, minor = (int(part) for part in match.groups() if part)
    return major, minor


def _platform(value: object) -> object:
    if value not in ("cuda", "rocm", "mps"):
        raise UsageError(f"{value!r} is not cuda, rocm or mps.")
    return value


def _rate(value: object) -> float:
    match = re.fullmatch(r"(.+)/\s*s", str(value).strip(), re.IGNORECASE)
    if match is None or not (rate := parse_size(match[1])):
        raise UsageError(f'{value!r} is not a bandwidth. Write it like "320 GB/s".')
    return float(rate)


def _latency(value: Any) -> float:
    seconds = parse_duration(value)
    if seconds >= 0.1:  # a bare number means seconds, which nobody intends here
        raise UsageError(f'{value!r} is too long for a latency. Write it like "5 us".')
    return seconds


# Each key, the field of Gpu that it sets, and its reader.
_KEYS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "name": ("name", _text),
    "title": ("title", _text),
    "memory": ("memory_bytes", parse_size),
    "context": ("context_bytes", parse_size),
    "capability": ("capability", _capability),
    "sm_count": ("sm_count", _count),
    "fp32_tflops": ("fp32_tflops", _positive),
    "tf32_tflops": ("tf32_tflops", _positive),
    "fp16_tflops": ("fp16_tflops", _positive),
    "bf16_tflops": ("bf16_tflops", _positive),
    "memory_bandwidth": ("memory_bytes_per_second", _rate),
    "l2": ("l2_bytes", parse_size),
    "power_watts": ("power_watts", _positive),
    "link_bandwidth": ("link_bytes_per_second", _rate),
    "link_latency": ("link_latency_seconds", _latency),
    "pcie_bandwidth": ("pcie_bytes_per_second", _rate),
    "platform": ("platform", _platform),
    "timings": ("timings", read_timings),
    "workspaces": ("workspaces", read_workspaces),
}
_REQUIRED = ("memory", "capability", "sm_count")

# The context grows with the number of multiprocessors: 3.0 to 5.1 MiB each where it was seen.
_CONTEXT_PER_SM = int(5.1 * 2**20)


def field_of(key: str) -> str:
    """The field of Gpu that a key sets."""
    return _KEYS[key][0]


def describe_gpu(table: Mapping[str, Any], name: str, base: Gpu | None = None) -> Gpu:
    """The card in `table`, called `name` unless it says otherwise. `base` gives the rest."""
    given = dict(_read(key, value) for key, value in table.items())
    fields: dict[str, Any] = (asdict(base) if base else {}) | {"name": name} | given
    for key in _REQUIRED:
        if field_of(key) not in fields:
            raise UsageError(f'{key} is missing. Add it, or start from a card with base = "t4".')
    fields.setdefault("title", fields["name"])
    fields["estimated"] = tuple(f for f in fields.get("estimated", ()) if f not in given)
    if "context_bytes" not in fields:
        fields["context_bytes"] = fields["sm_count"] * _CONTEXT_PER_SM
        fields["estimated"] += ("context_bytes",)
    gpu = Gpu(**fields)
    if gpu.memory_bytes <= gpu.context_bytes:
        raise UsageError(
            f"memory ({format_size(gpu.memory_bytes)}) must be larger than "
            f"context ({format_size(gpu.context_bytes)})."
        )
    return gpu


def _read(key: str, value: object) -> tuple[str, Any]:
    if key not in _KEYS:
        known = [*_KEYS, "base", "schema"]
        nearest = difflib.get_close_matches(key, known, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"The keys are {', '.join(known)}."
        raise UsageError(f"unknown key {key!r}. {hint}")
    field, reader = _KEYS[key]
    try:
        return field, reader(value)
    except UsageError as error:
        raise UsageError(f"{key}: {error}") from None
