"""Adapters for trainer libraries, which count batches and epochs themselves.

A shortened loader never reaches the step at which they evaluate or save, and their loops are not
in the user's code. Each adapter joins the run as a callback and moves it on to those steps.
"""

from trainprobe.when_imported import when_imported
from trainprobe.worker.pace.frameworks import huggingface, lightning


def install() -> None:
    when_imported("transformers.trainer", huggingface.adapt)
    when_imported("lightning.pytorch", lightning.adapt)
    when_imported("pytorch_lightning", lightning.adapt)
