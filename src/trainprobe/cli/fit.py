"""`trainprobe fit`."""

from trainprobe.cli.options import CPUS, EPOCHS, command_for
from trainprobe.commands.fit.command import fit
from trainprobe.records.options import Typed, switch

command = command_for(
    fit,
    "Say whether a training run fits in a GPU's memory.",
    epochs=EPOCHS,
    advice=switch("--no-advice", "Do not simulate remedies after oom or tight."),
    cpus=CPUS,
    snapshot=Typed(
        "FILE",
        "Write a memory snapshot for PyTorch's visualiser.",
        after="markdown",
        file="written",
    ),
)
