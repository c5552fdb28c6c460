"""The allocator's settings, as torch reads them from the environment."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

MIB = 1 << 20
UNLIMITED = sys.maxsize

# The first one that is set wins, even when it is empty; they are not merged.
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_OPTION = re.compile(r"([^:,\[\]]+):(\[[^\[\]]*\]|[^:,\[\]]+)(?:,|$)")
_OCTAVES = 16  # roundup_power2_divisions has one entry per doubling from 1 MiB
_LASTING = {
    "expandable_segments",
    "large_segment_size",
    "max_non_split_rounding",
    "per_process_memory_fraction",
}

# These govern host memory, locking and error reporting, so device memory is the same.
_HARMLESS = frozenset(
    {
        "graph_capture_record_stream_reuse",
        "pinned_free_catch_all",
        "pinned_max_cached_size_mb",
        "pinned_max_round_threshold_mb",
        "pinned_num_register_threads",
        "pinned_reserve_segment_size_mb",
        "pinned_use_background_threads",
        "pinned_use_cuda_host_register",
        "pinned_use_hip_host_register",
        "release_lock_on_cudamalloc",
        "release_lock_on_hipmalloc",
    }
)


@dataclass(frozen=True)
class AllocatorConfig:
    """What PYTORCH_ALLOC_CONF can change. Sizes are in bytes."""

    expandable_segments: bool = False
    max_split_size: int = UNLIMITED
    max_non_split_rounding: int = 20 * MIB
    large_segment_size: int = 20 * MIB
    roundup_power2_divisions: tuple[int, ...] = ()  # empty, or one entry per octave
    garbage_collection_threshold: float = 0.0
    per_process_memory_fraction: float = 1.0
    unmodelled: tuple[str, ...] = ()  # valid options that are not simulated, as written

    @classmethod
    def from_environment(cls, env: Mapping[str, str]) -> "AllocatorConfig":
        """The settings that torch would start with under `env`."""
        for variable in _VARIABLES:
            if variable in env:
                try:
                    return cls.parse(env[variable])
                except ValueError as error:
                    raise ValueError(f"{variable}: {error}") from None
        return cls()

    @classmethod
    def parse(cls, text: str) -> "AllocatorConfig":
        """Read "key:value,key:value". Raises ValueError where torch would."""
        options = _split(text)
        key = "large_segment_size_mb"  # first, because it bounds the others
        segment = _mebibytes(key, options.pop(key, "20"), 11)
        fields: dict[str, Any] = {"large_segment_size": segment, "max_non_split_rounding": segment}
        unmodelled = []
        for key, value in options.items():
            if key == "expandable_segments":
                fields[key] = _choice(key, value, "True", "False") == "True"
            elif key in ("max_split_size_mb", "max_non_split_rounding_mb"):
                fields[key.removesuffix("_mb")] = _mebibytes(key, value, segment // MIB)
            elif key == "roundup_power2_divisions":
                fields[key] = _divisions(value)
            elif key in ("garbage_collection_threshold", "per_process_memory_fraction"):
                fields[key] = _fraction(key, value, ends=key == "per_process_memory_fraction")
            elif key == "backend":
                if _choice(key, value, "native", "cudaMallocAsync") != "native":
                    unmodelled.append(f"{key}:{value}")
            elif key == "throw_on_cudamalloc_oom":
                if _choice(key, value, "True", "False") == "True":
                    unmodelled.append(f"{key}:{value}")
            elif key not in _HARMLESS:
                raise ValueError(f"torch has no allocator option {key!r}")
        return cls(**fields, unmodelled=tuple(unmodelled))

    def updated(self, text: str) -> "AllocatorConfig":
        """After a program's own call, in which some options outlast not being named."""
        named = {key.removesuffix("_mb") for key in _split(text)}
        kept = {name: getattr(self, name) for name in _LASTING - named}
        return replace(self.parse(text), **kept)

    def rounded(self, size: int) -> int:
        """The block size that a request for `size` bytes looks for."""
        step = 512
        if self.roundup_power2_divisions:
            octave = size.bit_length() - 1
            divisions = self.roundup_power2_divisions[min(max(octave - 20, 0), _OCTAVES - 1)]
            if divisions > 1 and size > step * divisions:
                step = (1 << octave) // divisions
        return -(-size // step) * step


def cublas_workspace_bytes(capability: tuple[int, int], env: Mapping[str, str]) -> int:
    """What cuBLAS keeps in the caching allocator, for each thread and stream that uses it."""
    buffers = re.findall(r":([0-9]+):([0-9]+)", env.get("CUBLAS_WORKSPACE_CONFIG", ""))
    if buffers:
        return sum(int(kib) * 1024 * int(count) for kib, count in buffers)
    return 32 * MIB if capability[0] >= 9 else 8 * MIB + 128 * 1024


def _split(text: str) -> dict[str, str]:
    text = "".join(text.split())
    options, position = {}, 0
    while position < len(text):
        match = _OPTION.match(text, position)
        if match is None:
            raise ValueError(f"expected key:value at {text[position:]!r}")
        options[match[1]] = match[2]
        position = match.end()
    return options


def _choice(key: str, value: str, *choices: str) -> str:
    if value not in choices:
        raise ValueError(f"{key} must be {' or '.join(choices)}, not {value!r}")
    return value


def _integer(key: str, value: str) -> int:
    digits = re.match(r"[-+]?[0-9]+", value)  # torch ignores what follows, as in "128MB"
    if digits is None:
        raise ValueError(f"{key} must be a whole number, not {value!r}")
    return int(digits[0]) % 2**64  # and reads -1 as the largest unsigned number


def _mebibytes(key: str, value: str, least: int) -> int:
    number = _integer(key, value)
    if number < least:
        raise ValueError(f"{key} must be at least {least}, not {value}")
    return min(number * MIB, UNLIMITED)


def _fraction(key: str, value: str, *, ends: bool) -> float:
    digits = re.match(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", value)
    if digits is None or not (0 < float(digits[0]) < 1 or (ends and float(digits[0]) in (0, 1))):
        raise ValueError(f"{key} must be between 0 and 1, not {value!r}")
    return float(digits[0])


def _power_of_two(value: str, *, or_zero: bool = False) -> int:
    number = _integer("roundup_power2_divisions", value)
    if number.bit_count() != 1 and not (or_zero and number == 0):
        raise ValueError(f"roundup_power2_divisions takes powers of two, not {value}")
    return number


def _divisions(value: str) -> tuple[int, ...]:
    """Read "4", or a list by size in MiB such as "[256:1,512:2,>:8]"."""
    if not value.startswith("["):
        return (_power_of_two(value),) * _OCTAVES
    table = [0] * _OCTAVES
    last = None
    for boundary, text in _split(value[1:-1]).items():
        if boundary == ">":
            octaves = range((last or 0) + 1, _OCTAVES)
        else:
            octave = min(_power_of_two(boundary).bit_length() - 1, _OCTAVES - 1)
            octaves = range(0 if last is None else octave, octave + 1)
            last = octave
        for index in octaves:
            table[index] = _power_of_two(text, or_zero=True)
    return tuple(table)
