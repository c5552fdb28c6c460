"""`trainprobe fit`."""

from typing import Annotated

from typer import Option

from trainprobe.cli import options
from trainprobe.cli.delivery import Delivery, write
from trainprobe.commands.fit.advice import advise_all
from trainprobe.commands.fit.command import assess_all, fit_result, pickled_snapshot, with_stacks
from trainprobe.commands.fit.description import describe_fit, describe_remedies
from trainprobe.commands.options.setup import Where, make_target


def command(
    target: options.Target = None,
    gpu: options.Gpu = None,
    device: options.Device = None,
    memory: options.Memory = None,
    settings: options.Set = None,
    values: options.Values = "fast",
    no_weights: options.NoWeights = False,
    epochs: options.Epochs = None,
    no_advice: Annotated[
        bool, Option("--no-advice", help="Do not simulate remedies after oom or tight.")
    ] = False,
    cpus: options.Cpus = None,
    nproc: options.Nproc = None,
    nodes: options.Nodes = "1",
    ranks: options.Ranks = None,
    network: options.Network = None,
    timeout: options.Timeout = "10m",
    json: options.Json = None,
    html: options.Html = None,
    markdown: options.Markdown = None,
    snapshot: Annotated[
        str | None, Option(metavar="FILE", help="Write a memory snapshot for PyTorch's visualiser.")
    ] = None,
    show_output: options.ShowOutput = False,
) -> None:
    """Say whether a training run fits in a GPU's memory."""
    where = Where(
        gpu, device, memory, values, not no_weights, timeout, nproc, nodes, ranks, network
    )
    trials = where.trials(make_target(target or [], settings=settings or ()))
    if snapshot is not None:
        trials = with_stacks(trials)
    delivery = Delivery(json, html, markdown, show_output, {"--snapshot": snapshot})
    with delivery.runner() as runner:
        assessments = assess_all(runner, trials, epochs, cpus)
        result = fit_result(assessments)
        delivery.show(describe_fit(result))
        if not no_advice:
            result.results = advise_all(runner, assessments, epochs)
    delivery.show(describe_remedies(result))
    if snapshot is not None and (data := pickled_snapshot(assessments[0])):
        write(snapshot, data)
    delivery.finish(result)
