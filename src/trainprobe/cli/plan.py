"""`trainprobe plan`."""

from trainprobe.cli.options import CPUS, command_for
from trainprobe.commands.plan.command import plan
from trainprobe.records.options import Typed

command = command_for(
    plan,
    "Say how many epochs or samples fit in a time budget. Mark your setting with {epochs}.",
    budget=Typed("TIME", "The time there is: 25m, 1h30m, 1-12:00:00."),
    reserve=Typed("TIME", "Keep this much of it back.", "0"),
    epochs=Typed("N", "Find the most samples that fit N epochs."),
    samples=Typed("N[,N]", "Samples in an epoch, if not the loader's."),
    batch_sizes=Typed("N[,N]", "Sizes to put in {batch}, without a search."),
    stages=Typed(
        "FILE:FUNCTION=TIME|N",
        "A function that prepares one sample, and its time or the samples wanted.",
        kind=list[str],
        flag="--stage",
    ),
    price=Typed("GPU=PRICE[,...]", "What an hour of each GPU costs."),
    cpus=CPUS,
    loader_rate=Typed("N", "Samples a second that the run's own loader will give.", kind=float),
)
