"""`trainprobe batch`."""

from typing import Annotated

from typer import Option

from trainprobe.cli import options
from trainprobe.cli.delivery import Delivery
from trainprobe.commands.batch.command import check_target, search_all
from trainprobe.commands.options.setup import Where, make_target
from trainprobe.commands.search.search import Limits
from trainprobe.units import parse_fraction


def command(
    target: options.Target = None,
    gpu: options.Gpu = None,
    device: options.Device = None,
    memory: options.Memory = None,
    fraction: Annotated[
        str, Option(metavar="SHARE", help="Use at most this share of the memory, as 0.6.")
    ] = "1",
    least: Annotated[int, Option("--min", metavar="N", help="The smallest size to try.")] = 1,
    most: Annotated[int | None, Option("--max", metavar="N", help="The largest to try.")] = None,
    multiple_of: Annotated[int, Option(metavar="N", help="Try only multiples of N.")] = 1,
    effective_batch: Annotated[
        int | None, Option(metavar="N", help="Split N into a micro-batch and accumulation steps.")
    ] = None,
    settings: options.Set = None,
    values: options.Values = "fast",
    no_weights: options.NoWeights = False,
    epochs: options.Epochs = None,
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
    """Find the largest batch that fits. Mark it with {batch} or :batch:."""
    limits = Limits(least, most, multiple_of, parse_fraction(fraction), effective_batch)
    chosen = make_target(target or [], settings=settings or ())
    check_target(chosen, limits, epochs)
    world = nproc, nodes, ranks, network
    trials = Where(gpu, device, memory, values, not no_weights, timeout, *world).trials(chosen)
    delivery = Delivery(json, html, markdown, show_output)
    with delivery.runner() as runner:
        result = search_all(runner, trials, limits, epochs)
    delivery.finish(result)
