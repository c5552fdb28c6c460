"""Choosing the device of a trial."""

import importlib

from trainprobe.data.trial import Trial


def prepare(trial: Trial) -> None:
    """Get this process ready for trials on the trial's kind of device. Runs no operator."""
    importlib.import_module("torch")
