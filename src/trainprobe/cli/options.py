"""Options that several commands share."""

from typing import Annotated

from typer import Argument, Option

Target = Annotated[
    list[str] | None,
    Argument(
        metavar="TARGET [ARGS]...",
        help="train.py, -m package.train, train.ipynb, file.py:job, torchvision:NAME, timm:NAME "
        "or hf:ID, with its own arguments.",
        show_default=False,
    ),
]
Gpu = Annotated[
    str | None,
    Option(metavar="NAME[,NAME]", help="Simulate these cards (see `gpus`), or one from a file."),
]
Device = Annotated[
    str | None, Option(metavar="NAME", help="Measure on cuda, cuda:N, mps, xpu or cpu.")
]
Memory = Annotated[str | None, Option(metavar="SIZE", help="Take the memory to be this, as 16GiB.")]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="Replace a top-level constant of the script."),
]
Values = Annotated[
    str, Option(metavar="fast|real", help="real computes every value on the CPU: slow and exact.")
]
NoWeights = Annotated[
    bool, Option("--no-weights", help="Do not download or read pretrained weights.")
]
Epochs = Annotated[
    float | None, Option(metavar="N", help="Project memory that keeps growing over N epochs.")
]
Nproc = Annotated[
    str | None, Option(metavar="N[,N]", help="Run as torchrun would, with N ranks on a machine.")
]
Nodes = Annotated[str, Option(metavar="N", help="The number of machines, with --nproc.")]
Ranks = Annotated[
    str | None, Option(metavar="N[,N]|all", help="Simulate these ranks as well as rank 0.")
]
Network = Annotated[
    str | None, Option(metavar="RATE", help="Each machine's link to the others, as 400Gbps.")
]
Cpus = Annotated[
    int | None, Option(metavar="N", help="Scale the data loader's time to a machine with N cores.")
]
Timeout = Annotated[str, Option(metavar="TIME", help="Give up on one run after this long.")]
Json = Annotated[
    str | None, Option("--json", metavar="FILE", help="Write the result as JSON; - for stdout.")
]
Html = Annotated[
    str | None, Option("--html", metavar="FILE", help="Write the result as one offline page.")
]
Markdown = Annotated[
    str | None, Option("--markdown", metavar="FILE", help="Write it as Markdown; - for stdout.")
]
ShowOutput = Annotated[bool, Option("--show-output", help="Show what the program prints.")]
