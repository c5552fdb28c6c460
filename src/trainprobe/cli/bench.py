"""`trainprobe bench`."""

from trainprobe.cli.options import command_for
from trainprobe.commands.bench.command import TOLERANCE, bench
from trainprobe.records.options import Typed

command = command_for(
    bench,
    "Find the fastest precision and backend settings, and what they cost in accuracy.\n\n"
    "Without a target, it times the built-in cases: conv64, unet128, matmul and attention.",
    modes=Typed(
        "MODE[,MODE]",
        "fp32, default, tf32, fp16, bf16, fp16-true or bf16-true, joined by + to "
        "autotune, channels-last, compile or threads=N.",
        after="device",
    ),
    batch_sizes=Typed("N[,N]", "Time these instead of the target's own."),
    train=Typed(
        None,
        "What to time. By default, what the target does.",
        kind=bool,
        flag="--train/--inference",
    ),
    tolerance=Typed(
        "SHARE", "The largest error of a mode that may be recommended.", str(TOLERANCE)
    ),
    duration=Typed("TIME", "How long to time each row.", "1s"),
    compare=Typed("FILE", "Show ratios to an earlier --json result.", file="read"),
    fail_slower=Typed("SHARE", "Exit 1 if a row got this much slower, as 10%."),
    csv=Typed("FILE", "Write the rows as CSV; - for stdout.", after="markdown", file="written"),
)
