"""The answer of `gpus`."""

from bisect import bisect_left
from itertools import groupby

from trainprobe.commands.describe.common import size
from trainprobe.records.gpu import Gpu
from trainprobe.render.blocks import Block, Paragraph, Table

_SOLD_AS = [gib << 30 for gib in (4, 6, 8, 12, 16, 24, 32, 40, 48, 80, 96)]
_LEGEND = "Memory is what torch can use. --gpu takes these names, or a TOML file."


def describe_gpus(gpus: list[Gpu], details: bool) -> list[Block]:
    ordered = sorted(gpus, key=lambda gpu: (_size_class(gpu), gpu.name))
    if details:
        headers = ["name", "card", "memory", "context", "capability"]
        legend = f"{_LEGEND} ~ marks an estimate."
        return [Table(headers, list(map(_card, ordered)), left=2), Paragraph(legend)]
    rows = [_alike(list(group)) for _, group in groupby(ordered, _size_class)]
    legend = f"{_LEGEND}\nAdd --details to see each card's own figures."
    return [Table(["memory", "names"], rows, left=2), Paragraph(legend)]


def _size_class(gpu: Gpu) -> int:
    return bisect_left(_SOLD_AS, gpu.memory_bytes)


def _alike(gpus: list[Gpu]) -> tuple[str, str]:
    sizes = sorted(gpu.memory_bytes for gpu in gpus)
    ends = dict.fromkeys([size(sizes[0]), size(sizes[-1])])
    return " to ".join(ends), ", ".join(gpu.name for gpu in gpus)


def _card(gpu: Gpu) -> tuple[str, ...]:
    memory, context = (
        "~" * (name in gpu.estimated) + size(getattr(gpu, name))
        for name in ("memory_bytes", "context_bytes")
    )
    return gpu.name, gpu.title, memory, context, "{}.{}".format(*gpu.capability)
