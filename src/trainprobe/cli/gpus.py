"""`trainprobe gpus`."""

import dataclasses
from json import dumps

from trainprobe.cli import options
from trainprobe.cli.delivery import Delivery, write
from trainprobe.commands.describe.result import SCHEMA
from trainprobe.commands.gpus.description import describe_gpus
from trainprobe.gpu.catalogue.cards import all_gpus


def command(json: options.Json = None) -> None:
    """List the cards that --gpu can simulate."""
    gpus = all_gpus()
    Delivery(json).show(describe_gpus(gpus))
    listing = {"schema": SCHEMA, "command": "gpus", "gpus": [dataclasses.asdict(g) for g in gpus]}
    write(json, dumps(listing, indent=2) + "\n")
