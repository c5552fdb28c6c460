"""`trainprobe gpus`."""

import dataclasses
from json import dumps

from trainprobe.cli import options
from trainprobe.cli.delivery import Delivery
from trainprobe.commands.describe.result import SCHEMA
from trainprobe.commands.gpus.description import describe_gpus
from trainprobe.gpu.catalogue.cards import all_gpus, other_gpus


def command(
    json: str | None = options.output("json"), details: bool = options.details_option()
) -> None:
    """List the cards that --gpu can simulate."""
    gpus = all_gpus()
    delivery = Delivery({"--json": json})
    delivery.show(describe_gpus([*gpus, *other_gpus()], details))
    listing = {"schema": SCHEMA, "command": "gpus", "gpus": [dataclasses.asdict(g) for g in gpus]}
    listing["other_gpus"] = [dataclasses.asdict(gpu) for gpu in other_gpus()]
    delivery.write("--json", dumps(listing, indent=2) + "\n")
