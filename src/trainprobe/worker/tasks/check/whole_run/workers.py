"""Loaders of our own over the program's data set, and what its workers have in common."""

import itertools
import os
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader

from trainprobe.worker.launch.frames import is_user_file
from trainprobe.worker.nesting import leaves
from trainprobe.worker.pace.batches import length_of
from trainprobe.worker.tasks.check.values import dtype_name
from trainprobe.worker.tasks.check.whole_run.inspecting import digest

_FRAME = re.compile(r'File "(.*)", line (\d+)')
COMPARED = 256  # batches of each worker of a stream
_DRAWS = 4  # samples that each worker reads twice
_DISTINCT = 8  # samples, below which workers may agree by chance


@contextmanager
def read(
    like: DataLoader[Any], collate: Callable[[Any], Any], processes: int, tasks: Any
) -> Iterator[Iterator[Any]]:
    """`tasks` gives the keys of each batch, and is None for a stream."""
    options: dict[str, Any] = {"batch_size": like.batch_size, "drop_last": like.drop_last}
    if tasks is not None:
        is_automatic = like.batch_sampler is not None
        options = {"batch_sampler": tasks} if is_automatic else {"sampler": tasks}
        options |= {} if is_automatic else {"batch_size": None}
    if processes and like.num_workers:
        options["multiprocessing_context"] = like.multiprocessing_context
    start = like.worker_init_fn if like.num_workers else None
    options |= {"num_workers": processes, "collate_fn": collate, "worker_init_fn": start}
    batches: Any = iter(DataLoader(like.dataset, **options))
    try:
        yield batches
    finally:
        if processes:  # left to the collector, as after an error, this waits 5 s for each
            batches._shutdown_workers()


def each_alone(like: DataLoader[Any], keys: list[Any]) -> list[Any]:
    """The form of each sample, or what it raised."""
    found: list[Any] = []
    with read(like, _form, min(like.num_workers, 1), [[key] for key in keys]) as forms:
        for _ in keys:
            try:
                found.append(next(forms))
            except Exception as error:
                found.append(error)
    return found


def repeated_randomness(loader: DataLoader[Any]) -> str:
    """Two workers read the same samples twice. Chance changes them, but both in the same way."""
    if loader.batch_sampler is None or not length_of(loader.dataset):
        return ""
    try:
        keys = list(next(iter(loader.batch_sampler)))[:_DRAWS]
        tasks = [[key] for key in keys * 2 for _ in range(2)]
        with read(loader, digest, 2, tasks) as batches:
            digests = list(batches)
    except Exception:  # a stream, or a sample that fails now and then
        return ""
    first, second = digests[::2], digests[1::2]
    if first != second or first[: len(keys)] == first[len(keys) :]:
        return ""
    return (
        "draw the same random numbers, because each has a copy of one generator or is given one "
        "seed. Seed each from torch.utils.data.get_worker_info().seed."
    )


def repeated_samples(digests: dict[int, list[bytes]]) -> str:
    """Given those of each worker's first batches."""
    sets = [
        {batch[at : at + 8] for batch in batches for at in range(0, len(batch), 8)}
        for batches in digests.values()
    ]
    for one, other in itertools.pairwise(sets):
        if len(one & other) >= max(0.9 * min(len(one), len(other)), _DISTINCT):
            return (
                "each give the same samples, so an epoch holds each of them several times. Split "
                "the stream by torch.utils.data.get_worker_info()."
            )
    return ""


def described(error: Any) -> str:
    """With the user's line. An error from a worker carries its traceback as text."""
    text = (
        str(error) if not isinstance(error, KeyError) else str(error.args[0] if error.args else "")
    )
    if "Original Traceback" in text:
        frames = _FRAME.findall(text)
        lines = text.strip().splitlines()
        last = max(at for at, line in enumerate(lines) if line.startswith("  ")) + 1
        cause = lines[min(last, len(lines) - 1)]
    else:
        frames = [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
        cause = f"{type(error).__name__}: {text.strip().partition(chr(10))[0]}"
    own = [(file, line) for file, line in frames if is_user_file(file)]
    place = f" at {os.path.relpath(own[-1][0])}:{own[-1][1]}" if own else ""
    return f"{cause[:240].rstrip(': .')}{place}."


def _form(samples: list[Any]) -> str:
    parts = [
        f"{dtype_name(leaf.dtype)} {list(leaf.shape)}"
        if hasattr(leaf, "shape") and hasattr(leaf, "dtype")
        else f"a list of {len(leaf)}"
        if isinstance(leaf, list)
        else type(leaf).__name__
        for _, leaf in leaves(samples[0], _is_field)
    ]
    return f"({', '.join(parts[:8])})"


def _is_field(value: Any) -> bool:
    is_row = isinstance(value, list) and all(isinstance(each, int | float) for each in value)
    return is_row or hasattr(value, "shape")
