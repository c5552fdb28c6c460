"""The catalogue, for the terminal."""

from rich.console import Group, RenderableType

from trainprobe.data.gpu import Gpu
from trainprobe.reports.text import plain, size, table


def show_gpus(gpus: list[Gpu]) -> RenderableType:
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
    legend = "\nMemory is what torch can use. ~ marks an estimate. --gpu also takes a TOML file."
    return Group(table(["name", "card", "memory", "context", "capability"], rows, 2), plain(legend))
