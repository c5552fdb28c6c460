"""The pre-flight check for PyTorch training, with or without a GPU."""

from trainprobe.job import Job

__all__ = ["Job"]
