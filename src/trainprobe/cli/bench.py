"""`trainprobe bench`."""

from typing import Annotated

from typer import Option

from trainprobe.cli import options
from trainprobe.cli.delivery import Delivery, write
from trainprobe.commands.bench.command import (
    TOLERANCE,
    answer,
    make_order,
    make_question,
    make_trials,
)
from trainprobe.commands.bench.description import bench_csv
from trainprobe.commands.options.setup import Where


def command(
    target: options.Target = None,
    gpu: options.Gpu = None,
    device: options.Device = None,
    modes: Annotated[
        str | None,
        Option(
            metavar="MODE[,MODE]",
            help="fp32, default, tf32, fp16, bf16, fp16-true or bf16-true, joined by + to "
            "autotune, channels-last, compile or threads=N.",
        ),
    ] = None,
    batch_sizes: Annotated[
        str | None, Option(metavar="N[,N]", help="Time these instead of the target's own.")
    ] = None,
    train: Annotated[
        bool | None,
        Option("--train/--inference", help="What to time. By default, what the target does."),
    ] = None,
    tolerance: Annotated[
        str, Option(metavar="SHARE", help="The largest error of a mode that may be recommended.")
    ] = str(TOLERANCE),
    duration: Annotated[str, Option(metavar="TIME", help="How long to time each row.")] = "1s",
    compare: Annotated[
        str | None, Option(metavar="FILE", help="Show ratios to an earlier --json result.")
    ] = None,
    fail_slower: Annotated[
        str | None, Option(metavar="SHARE", help="Exit 1 if a row got this much slower, as 10%.")
    ] = None,
    settings: options.Set = None,
    timeout: options.Timeout = "10m",
    json: options.Json = None,
    html: options.Html = None,
    markdown: options.Markdown = None,
    csv: Annotated[
        str | None, Option("--csv", metavar="FILE", help="Write the rows as CSV; - for stdout.")
    ] = None,
    show_output: options.ShowOutput = False,
) -> None:
    """Find the fastest precision and backend settings, and what they cost in accuracy.

    Without a target, it times the built-in cases: conv64, unet128, matmul and attention.
    """
    order = make_order(modes, batch_sizes, train, duration)
    trials = make_trials(target, (), settings or (), order, Where(gpu, device, timeout=timeout))
    question = make_question(trials, tolerance, compare, fail_slower)
    delivery = Delivery(json, html, markdown, show_output, {"--csv": csv}, {"--compare": compare})
    with delivery.runner() as runner:
        result = answer(runner, question)
    write(csv, bench_csv(result))
    delivery.finish(result)
