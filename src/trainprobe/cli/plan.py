"""`trainprobe plan`."""

from typing import Annotated

from typer import Option

from trainprobe.cli import options
from trainprobe.cli.delivery import Delivery
from trainprobe.commands.options.setup import Where, make_target
from trainprobe.commands.plan.command import plan_all
from trainprobe.commands.plan.options import read_options


def command(
    target: options.Target = None,
    budget: Annotated[
        str | None, Option(metavar="TIME", help="The time there is: 25m, 1h30m, 1-12:00:00.")
    ] = None,
    reserve: Annotated[str, Option(metavar="TIME", help="Keep this much of it back.")] = "0",
    epochs: Annotated[
        str | None, Option(metavar="N", help="Find the most samples that fit N epochs.")
    ] = None,
    samples: Annotated[
        str | None, Option(metavar="N[,N]", help="Samples in an epoch, if not the loader's.")
    ] = None,
    batch_sizes: Annotated[
        str | None, Option(metavar="N[,N]", help="Sizes to put in {batch}, without a search.")
    ] = None,
    stages: Annotated[
        list[str] | None,
        Option(
            "--stage",
            metavar="FILE:FUNCTION=TIME|N",
            help="A function that prepares one sample, and its time or the samples wanted.",
        ),
    ] = None,
    price: Annotated[
        str | None, Option(metavar="GPU=PRICE[,...]", help="What an hour of each GPU costs.")
    ] = None,
    cpus: options.Cpus = None,
    gpu: options.Gpu = None,
    device: options.Device = None,
    memory: options.Memory = None,
    settings: options.Set = None,
    values: options.Values = "fast",
    no_weights: options.NoWeights = False,
    nproc: options.Nproc = None,
    nodes: options.Nodes = "1",
    ranks: options.Ranks = None,
    network: options.Network = None,
    timeout: options.Timeout = "10m",
    json: options.Json = None,
    html: options.Html = None,
    markdown: options.Markdown = None,
    show_output: options.ShowOutput = False,
) -> None:
    """Say how many epochs or samples fit in a time budget."""
    world = nproc, nodes, ranks, network
    where = Where(gpu, device, memory, values, not no_weights, timeout, *world)
    trials = where.trials(make_target(target or [], settings=settings or ()))
    asked = read_options(
        trials,
        budget,
        reserve=reserve,
        epochs=epochs,
        samples=samples,
        batch_sizes=batch_sizes,
        stages=stages or (),
        price=price,
        cpus=cpus,
    )
    delivery = Delivery(json, html, markdown, show_output)
    with delivery.runner() as runner:
        result = plan_all(runner, trials, asked)
    delivery.finish(result)
