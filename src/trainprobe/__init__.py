"""The pre-flight check for PyTorch training, with or without a GPU."""

from typing import TYPE_CHECKING, Any

from trainprobe.errors import UsageError
from trainprobe.job import Job
from trainprobe.version import __version__

if TYPE_CHECKING:
    from trainprobe.commands.api import batch, bench, calibrate, check, fit, gpus, plan, report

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


def __getattr__(name: str) -> Any:
    """Workers and their children import this package too, and need none of the commands."""
    if name not in __all__:
        raise AttributeError(f"module 'trainprobe' has no attribute {name!r}")
    from trainprobe.commands import api

    return getattr(api, name)


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext trainprobe` calls."""
    from trainprobe.notebook import register

    register(shell)


def __dir__() -> list[str]:
    return list(__all__)
