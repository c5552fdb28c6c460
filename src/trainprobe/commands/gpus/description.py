"""The answer of `gpus`."""

from trainprobe.commands.describe.common import size
from trainprobe.records.gpu import Gpu
from trainprobe.render.blocks import Block, Paragraph, Table


def describe_gpus(gpus: list[Gpu]) -> list[Block]:
    def figure(gpu: Gpu, name: str) -> str:
        return "~" * (name in gpu.estimated) + size(getattr(gpu, name))

    rows = [
        (
            gpu.name,
            gpu.title,
            figure(gpu, "memory_bytes"),
            figure(gpu, "context_bytes"),
            "{}.{}".format(*gpu.capability),
        )
        for gpu in gpus
    ]
    legend = "Memory is what torch can use. ~ marks an estimate. --gpu also takes a TOML file."
    return [Table(["name", "card", "memory", "context", "capability"], rows, 2), Paragraph(legend)]
