"""`trainprobe batch`."""

from trainprobe.cli.options import EPOCHS, command_for
from trainprobe.commands.batch.command import batch
from trainprobe.records.options import Typed

command = command_for(
    batch,
    "Find the largest batch that fits. Mark it with {batch} or :batch:.",
    fraction=Typed("SHARE", "Use at most this share of the memory, as 0.6.", "1", after="memory"),
    min=Typed("N", "The smallest size to try.", 1, int),
    max=Typed("N", "The largest to try.", kind=int),
    multiple_of=Typed("N", "Try only multiples of N.", 1, int),
    effective_batch=Typed("N", "Split N into a micro-batch and accumulation steps.", kind=int),
    epochs=EPOCHS,
)
