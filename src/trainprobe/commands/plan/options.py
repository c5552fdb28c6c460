"""The options of `plan`, checked before any work."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trainprobe.commands.speed.timed import check_cpus
from trainprobe.errors import UsageError
from trainprobe.gpu.catalogue.cards import find_gpus
from trainprobe.records.changes import Size, has_placeholder, length_marks
from trainprobe.records.results import Fit
from trainprobe.records.trial import Target
from trainprobe.units import Counts, parse_counts, parse_duration
from trainprobe.worker.launch.sources import job_library

Stages = str | Sequence[str] | Mapping[str, str | int]
Prices = str | float | Mapping[str, float] | None

_STAGE = "--stage make_data.py:make_sample=10m, or =2000 for a number of samples"
_PRICE = "--price t4=0.35,a100-40gb=1.29"
_LONGEST_LIST = 32


@dataclass(frozen=True)
class StageOption:
    name: str  # file.py:function
    budget: float | None = None
    samples: int | None = None


@dataclass(frozen=True)
class PlanOptions:
    budget: float
    reserve: float
    epochs: int | None
    samples: list[int]
    batch_sizes: list[int]
    stages: list[StageOption]
    prices: dict[str, float]  # for an hour, by the name that results give the GPU
    cpus: int | None
    loader_rate: float | None = None  # samples a second

    def cost(self, fit: Fit, seconds: float) -> float | None:
        price = self.prices.get(fit.gpu)
        return None if price is None else price * (fit.world_size or 1) * seconds / 3600


def check_together(target: Target, asked: PlanOptions) -> None:
    check_cpus(asked.cpus)
    if asked.reserve >= asked.budget:
        raise UsageError(
            "--reserve takes the whole budget. Pass a smaller one, as in --reserve 1m."
        )
    if asked.loader_rate is not None and not 0 < asked.loader_rate < math.inf:
        raise UsageError("--loader-rate is in samples a second, as in --loader-rate 800.")
    if len(marks := length_marks(target)) > 1:
        raise UsageError("Mark the run's length with {epochs} or with {steps}, not with both.")
    if marks and (asked.epochs or asked.samples):
        raise UsageError(
            f"{{{marks[0]}}} asks for the run's length, so leave out --epochs and --samples "
            "before the target."
        )
    if asked.batch_sizes or has_placeholder(target):
        Size(1).edit(target)  # a script must say where the size goes
    if job_library(target) and not (asked.samples or asked.epochs):
        raise no_length(f"{target.name} has no data set")


def no_length(cause: str) -> UsageError:
    return UsageError(
        f"{cause}, so an epoch has no length. Pass --samples N for the samples in an epoch, "
        "or --epochs N to learn how many samples fit."
    )


def read_budget(value: str | float | None) -> float:
    if value is None:
        raise UsageError("Say how much time there is, as in --budget 25m.")
    if not (seconds := read_duration("--budget", value)):
        raise UsageError("--budget must be more than zero, as in --budget 25m.")
    return seconds


def read_duration(option: str, value: str | float) -> float:
    try:
        return parse_duration(value)
    except UsageError as error:
        raise UsageError(f"{option}: {error}") from None


def read_epochs(value: int | str | None) -> int | None:
    if value is None:
        return None
    first, *more = read_counts("--epochs", str(value), "5")
    if more:
        raise UsageError("--epochs takes one number. Pass --epochs 5.")
    return first


def read_counts(option: str, value: Counts, example: str) -> list[int]:
    if value is None or (isinstance(value, list | tuple | range) and not value):
        return []
    if isinstance(value, str) and re.search(r",0[0-9][0-9](,|$)", value):
        raise UsageError(f"Commas in {option} separate a list. Pass {option} {example}.")
    counts = parse_counts(option, value, example, digits=15)
    if len(counts) > _LONGEST_LIST:
        raise UsageError(f"{option} takes at most {_LONGEST_LIST} numbers.")
    return sorted(counts)


def read_stages(stages: Stages) -> list[StageOption]:
    if isinstance(stages, Mapping):
        stages = [f"{name}={amount}" for name, amount in stages.items()]
    return [_stage(text) for text in ([stages] if isinstance(stages, str) else stages)]


def _stage(text: str) -> StageOption:
    name, _, amount = str(text).rpartition("=")
    file, _, function = name.rpartition(":")
    if not (file.endswith(".py") and function.isidentifier() and amount.strip()):
        raise UsageError(f"--stage {text} is not a stage. Write it like {_STAGE}.")
    if not os.path.isfile(file):
        raise UsageError(f"--stage {text}: there is no file {file}.")
    if amount.strip().replace("_", "").isdecimal():
        wish = StageOption(name, samples=int(amount.strip().replace("_", "")))
    else:
        wish = StageOption(name, budget=read_duration("--stage", amount))
    if not (wish.samples or wish.budget):
        raise UsageError(f"--stage {text} asks for nothing. Write it like {_STAGE}.")
    return wish


def read_prices(price: Prices, names: list[str]) -> dict[str, float]:
    if price is None:
        return {}
    if isinstance(price, Mapping):
        pairs = [(str(name), str(amount)) for name, amount in price.items()]
    else:
        pairs = [item.rpartition("=")[::2] for item in str(price).split(",")]
    return {_priced(name.strip(), names): _amount(amount) for name, amount in pairs}


def _priced(name: str, names: list[str]) -> str:
    if not name and len(names) > 1:
        raise UsageError(f"Give each GPU its own price for an hour, as in {_PRICE}.")
    if not name or name in names:
        return name or names[0]
    if (found := find_gpus(name)[0].name) not in names:
        raise UsageError(f"--price names {found}, which is not planned for. Add it to --gpu.")
    return found


def _amount(text: str) -> float:
    try:
        if 0 <= (amount := float(text.strip().lstrip("$"))) < math.inf:
            return amount
    except ValueError:
        pass
    raise UsageError(f"{text!r} is not a price for an hour. Write it like {_PRICE}.")
