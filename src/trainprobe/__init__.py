"""The pre-flight check for PyTorch training, with or without a GPU."""

import importlib
from typing import TYPE_CHECKING, Any

from trainprobe.errors import UsageError
from trainprobe.job import Job
from trainprobe.version import __version__

if TYPE_CHECKING:
    from trainprobe.gpu.catalogue.cards import all_gpus as gpus
    from trainprobe.questions.batch import batch
    from trainprobe.questions.bench import bench
    from trainprobe.questions.calibrate import calibrate
    from trainprobe.questions.check import check
    from trainprobe.questions.fit import fit
    from trainprobe.questions.plan import plan
    from trainprobe.questions.report import report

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
    "batch": "trainprobe.questions.batch:batch",
    "bench": "trainprobe.questions.bench:bench",
    "calibrate": "trainprobe.questions.calibrate:calibrate",
    "check": "trainprobe.questions.check:check",
    "fit": "trainprobe.questions.fit:fit",
    "gpus": "trainprobe.gpu.catalogue.cards:all_gpus",
    "plan": "trainprobe.questions.plan:plan",
    "report": "trainprobe.questions.report:report",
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
