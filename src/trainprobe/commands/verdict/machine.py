"""The verdict for a whole machine: each of several cards, its host memory and its disk."""

from dataclasses import replace

from trainprobe.commands.verdict import ranks
from trainprobe.commands.verdict.ruling import overrun, with_gaps, with_gaps_of
from trainprobe.records.activity import Activity
from trainprobe.records.machine import CardUse
from trainprobe.records.results import Fit
from trainprobe.records.trial import Trial
from trainprobe.units import format_size


def cards_to_watch(first: Activity) -> list[int]:
    """Besides card 0. A run follows one card closely, and a replica holds less than its source."""
    most = max((each.peak_device_bytes for each in first.cards), default=0)
    others = (each for each in first.cards[1:] if each.peak_allocated_bytes)
    return [e.index for e in others if not e.is_replica or e.peak_device_bytes == most]


def for_cards(fits: dict[int, Fit], seen: dict[int, Activity]) -> tuple[int, Fit]:
    """The fullest card, and its answer as the answer for all of them."""
    used = {each.index for each in seen[0].cards if each.peak_allocated_bytes}
    fits = {index: fit for index, fit in fits.items() if index in used} or fits
    index = ranks.fullest(fits)
    cards = [_as_judged(each, fits.get(each.index)) for each in seen[index].cards]
    fit = replace(fits[index], card=index, cards=cards)
    return index, with_gaps_of(fit, fits.values())


def _as_judged(use: CardUse, fit: Fit | None) -> CardUse:
    if fit is None or not (fit.peak_allocated_bytes and fit.peak_device_bytes):
        return use
    return CardUse(use.index, fit.peak_allocated_bytes, fit.peak_device_bytes, use.is_replica)


def with_host(trial: Trial, fit: Fit, activity: Activity) -> Fit:
    """Each rank on the machine is taken to hold as much as this one."""
    use, processes = activity.host, trial.world.nproc if trial.world else 1
    if use is None:
        return fit
    memory = (use.process_bytes + use.workers_bytes) * processes
    fit = replace(fit, peak_host_bytes=memory, written_bytes=use.written_bytes)
    if (limit := trial.host_limit) and memory > limit:
        workers = format_size(use.workers_bytes * processes)
        share = f", of which its loader workers take {workers}" * bool(use.workers_bytes)
        text = f"It needs {format_size(memory)} of host memory{share}, and there is"
        return overrun(fit, f"{text} {format_size(limit)}.", use.memory_is_projected)
    if (disk := trial.options.disk_bytes) and use.written_bytes > disk:
        text = f"Its files take {format_size(use.written_bytes)} of disk, and there is"
        return overrun(fit, f"{text} {format_size(disk)}.", use.disk_is_projected)
    is_asked = trial.options.host_memory or disk
    if is_asked and activity.shortened and fit.verdict in ("fits", "tight"):
        return with_gaps(fit, ["host memory and files were projected over thinned loops"])
    return fit
