"""The pre-flight check for PyTorch training, with or without a GPU."""

import importlib
from typing import TYPE_CHECKING, Any

from trainprobe.errors import UsageError
from trainprobe.job import Job
from trainprobe.version import __version__

if TYPE_CHECKING:
    from trainprobe.commands.batch.command import batch
    from trainprobe.commands.bench.command import bench
    from trainprobe.commands.calibrate.command import calibrate
    from trainprobe.commands.check.command import check
    from trainprobe.commands.fit.command import fit
    from trainprobe.commands.plan.command import plan
    from trainprobe.commands.report.command import report
    from trainprobe.gpu.catalogue.cards import all_gpus as gpus

__all__ = [
    "Job",
    "UsageError",
    "__version__",
    "batch",
    "bench",
    "calibrate",
    "check",
    "fit",
    "gpus",
    "plan",
    "report",
]

# Workers and their children import this package too, and need none of these.
_LAZY = {
    "batch": "trainprobe.commands.batch.command:batch",
    "bench": "trainprobe.commands.bench.command:bench",
    "calibrate": "trainprobe.commands.calibrate.command:calibrate",
    "check": "trainprobe.commands.check.command:check",
    "fit": "trainprobe.commands.fit.command:fit",
    "gpus": "trainprobe.gpu.catalogue.cards:all_gpus",
    "plan": "trainprobe.commands.plan.command:plan",
    "report": "trainprobe.commands.report.command:report",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'trainprobe' has no attribute {name!r}")
    module, _, attribute = _LAZY[name].partition(":")
    return getattr(importlib.import_module(module), attribute)


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext trainprobe` calls."""
    importlib.import_module("trainprobe.notebook").register(shell)


def __dir__() -> list[str]:
    return list(__all__)
