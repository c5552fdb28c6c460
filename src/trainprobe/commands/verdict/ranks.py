"""A verdict for several ranks: that of the fullest."""

import re
from dataclasses import replace
from typing import cast

from trainprobe.commands.options.worlds import node_rank
from trainprobe.commands.verdict.ruling import with_gaps_of
from trainprobe.records.activity import Activity
from trainprobe.records.notices import Notice
from trainprobe.records.record import Record
from trainprobe.records.results import Fit, RankFit
from trainprobe.records.trial import Launch, Trial
from trainprobe.records.world import DEFAULT_NETWORK, World
from trainprobe.runner.environment import visible_gpus, with_typed
from trainprobe.runner.runner import Runner

_WINDING_UP_SECONDS = 330.0  # for the ranks' imports, and for the launcher to report a hang
_WANTS_TORCHRUN = re.compile(
    r"\b(LOCAL_RANK|RANK|WORLD_SIZE|MASTER_ADDR|torchrun)\b|process group has not been initialized"
)


def as_rank(trial: Trial, rank: int, first: Record | None) -> Trial:
    """The trial of one simulated rank. `first` is rank 0's record, once there is one."""
    assert trial.world is not None
    broadcasts = first.findings.broadcasts if first and first.findings else {}
    return replace(trial, world=replace(trial.world, rank=rank, broadcasts=broadcasts))


def run_real_ranks(runner: Runner, trial: Trial) -> dict[int, Record]:
    """The record of each rank on this machine. The rank that ended the others comes first."""
    assert trial.world is not None and trial.device is not None
    launcher = replace(
        trial.doing(Launch(trial, (node_rank() or 0) if trial.world.nodes > 1 else 0)),
        timeout=trial.timeout + _WINDING_UP_SECONDS,
        environment={
            **trial.environment,
            **visible_gpus(trial.device, trial.world.nproc, with_typed(trial.target.environment)),
        },
    )
    whole = runner.run(launcher, why="for a verdict on real ranks")
    records = whole.findings or {0: replace(cast(Record, whole))}
    for record in records.values():
        record.output, record.seconds = whole.output, whole.seconds
        record.protection, record.redirected = whole.protection, whole.redirected
        if whole.ending != "finished":  # the machine's memory ran out, for one
            record.ending, record.detail = whole.ending, whole.detail
    return records


def fullest(fits: dict[int, Fit]) -> int:
    """Among ranks without a verdict the first is taken, since the others follow from it."""

    def severity(rank: int) -> tuple[int, int]:
        fit = fits[rank]
        return fit.severity, (fit.verdict != "unknown") * (fit.peak_device_bytes or 0)

    return max(fits, key=severity)


def for_world(world: World, fits: dict[int, Fit], rank: int, activity: Activity | None) -> Fit:
    """That rank's answer, as the answer for all of them."""
    fit = replace(
        fits[rank],
        ranks=[_summary(each, fits[each]) for each in sorted(fits)],
        world_size=world.size,
        rank=rank,
        global_batch_size=global_batch(fits[rank].batch_size, activity),
        warnings=list(dict.fromkeys(text for each in fits.values() for text in each.warnings)),
        assumptions=list(dict.fromkeys(t for each in fits.values() for t in each.assumptions)),
    )
    fit = with_gaps_of(fit, fits.values())
    if fit.basis == "simulated" and world.size > 1:
        return fit.assuming(*(Notice("ranks", text) for text in _simulation_notes(world, fit)))
    if len(fits) < world.size:
        return fit.assuming(Notice("ranks", "The figures cover this machine's ranks only."))
    return fit


def global_batch(size: int | None, activity: Activity | None) -> int | None:
    """The samples that all ranks take at once, if each takes `size`."""
    return size * activity.replicas if size and activity else None


def fewest_cards(fits: list[Fit]) -> dict[str, int | None]:
    """For each GPU, the smallest world that fits. Empty unless several were tried."""
    if len({fit.world_size for fit in fits}) < 2:
        return {}
    fitting = [fit for fit in fits if fit.verdict in ("fits", "tight")]
    return {
        gpu: min((fit.world_size or 1 for fit in fitting if fit.gpu == gpu), default=None)
        for gpu in dict.fromkeys(fit.gpu for fit in fits)
    }


def with_nproc_hint(fit: Fit) -> Fit:
    """For a program that was run alone and missed torchrun."""
    if fit.verdict != "unknown" or not _WANTS_TORCHRUN.search(fit.reason):
        return fit
    return replace(
        fit, reason=f"{fit.reason.rstrip('.')}. It seems to need torchrun: pass --nproc N."
    )


def _summary(rank: int, fit: Fit) -> RankFit:
    peaks = fit.peak_allocated_bytes, fit.peak_reserved_bytes, fit.peak_device_bytes
    return RankFit(rank, fit.verdict, *peaks, fit.step_seconds)


def _simulated_ranks(world: World) -> str:
    listed = ", ".join(map(str, world.ranks))
    return f"rank {listed} was" if len(world.ranks) == 1 else f"ranks {listed} were"


def _simulation_notes(world: World, fit: Fit) -> list[str]:
    notes = []
    if len(world.ranks) < world.size:
        notes.append(
            f"Only {_simulated_ranks(world)} simulated. If others hold more, name them in --ranks."
        )
    if fit.step_seconds:
        notes.append(
            "The time of collectives comes from the links' nominal rates. Over PCIe and between "
            "machines it is unvalidated."
        )
    if fit.step_seconds and world.nodes > 1 and world.network_bytes_per_second is None:
        notes.append(
            f"Each machine is taken to have a {DEFAULT_NETWORK * 8 / 1e9:g} Gbps network. "
            "Set it with --network."
        )
    return notes
