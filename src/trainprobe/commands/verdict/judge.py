"""From the record of a trial to the answer for one GPU."""

from dataclasses import replace

from trainprobe.commands.speed.predicted import with_predicted_step
from trainprobe.commands.verdict import coverage, error, gaps, growth
from trainprobe.commands.verdict import peak as peaks
from trainprobe.commands.verdict.growth import Length, Projection
from trainprobe.commands.verdict.peak import Peak
from trainprobe.commands.verdict.room import least_room
from trainprobe.commands.verdict.timeline import timeline
from trainprobe.records.activity import Activity, Failure
from trainprobe.records.notices import Notice
from trainprobe.records.record import Record, activity_of
from trainprobe.records.results import Fit, Growth
from trainprobe.records.trial import Trial
from trainprobe.records.wording import listed
from trainprobe.units import format_duration, format_size

_NOTICEABLE = 0.05  # of the peak
_ENDLESS = 10**6  # steps; growth that leaves room for as many is only a warning


def is_oom(trial: Trial, record: Record) -> bool:
    """Whether the program ran out of memory and never trained on, however it then ended."""
    if record.ending == "oom":
        return True
    if trial.device in ("cpu", "mps") and record.ending == "host-memory":
        return True
    activity: Activity | None = record.findings
    if activity is None or not activity.failures or record.ending == "unsupported":
        return False
    last = activity.failures[-1]
    if last.phase == "evaluation" and activity.forwards > last.forwards:
        return False
    if activity.optimizers or activity.backwards:
        return activity.updates == last.update
    return activity.forwards == last.forwards


def judge(
    trial: Trial, record: Record, uncapped: Record | None = None, length: Length | None = None
) -> Fit:
    """`uncapped` is the same trial without a memory limit, after an OOM."""
    activity: Activity | None = record.findings
    fit = Fit(
        gpu=trial.gpu.name if trial.gpu else trial.device or "",
        basis="simulated" if trial.gpu else "measured",
        verdict="unknown",
        capacity_bytes=trial.memory_bytes or (trial.gpu.memory_bytes if trial.gpu else None),
        assumptions=list(record.assumptions),
        traceback=trial.traceback_of(record),
        output=record.output,
    )
    if activity is not None:
        _note_activity(fit, activity)
    if is_oom(trial, record):
        _judge_failure(fit, record, uncapped, length)
    elif obstacle := _obstacle(record):
        fit.reason = obstacle
        if record.ending == "timeout" and activity is not None and activity.forwards:
            _keep_what_was_seen(fit, record, activity)
    else:
        assert activity is not None
        fit.verdict, fit.incomplete_reasons = "fits", gaps.gaps_in_a_fit(record, activity)
        _measure(fit, record, activity, _after_recovery(activity), length)
    fit.complete = fit.verdict != "unknown" and not fit.incomplete_reasons
    if trial.gpu and fit.peak_device_bytes:
        return with_predicted_step(fit, activity_of(uncapped or record), trial.gpu)
    return fit


def _note_activity(fit: Fit, activity: Activity) -> None:
    fit.capacity_bytes, fit.updates = activity.capacity, activity.updates
    fit.parameters, fit.batch_size = activity.parameters or None, activity.batch_size
    fit.warnings = list(activity.warnings)
    if activity.others:
        text = f"Other processes hold {format_size(activity.others)}, taken off."
        fit.assumptions.append(Notice("capacity", text))


def _obstacle(record: Record) -> str:
    """Why a run that did not run out of memory still gives no verdict."""
    activity: Activity | None = record.findings
    if record.ending not in ("finished", "stopped") or activity is None:
        failed = record.ending in ("raised", "exited") and not record.is_our_bug
        seen = activity_of(record)
        guessed = failed and (seen.guesses or (seen.has_read_guesses and record.is_about_values))
        hint = " It had read values that were only guessed; try --values real." if guessed else ""
        return record.detail + hint
    if not any(span.end.peak_allocated for span in activity.spans):
        return (
            "The program never put a tensor on the device. Check how it chooses its device. If "
            "the file only defines a Job, name that too, as in jobs.py:job."
        )
    if not (activity.forwards or activity.backwards) and (activity.optimizers or activity.loaded):
        return "The program ended before it ran its model on the device."
    cut_short = activity.shortened or record.ending == "stopped"
    if cut_short and activity.optimizers and not activity.updates:
        return (
            "The program built an optimizer but never stepped it while it was watched. If it "
            "waits for a warm-up or a full buffer, shorten that with an argument or --set."
        )
    return ""


def _after_recovery(activity: Activity) -> int:
    """The first span to count: that of the first attempt after the last OOM."""
    if not activity.failures:
        return 0
    later = range(activity.after_failures(), len(activity.spans))
    attempts = (
        i for i in later if activity.spans[i].phase in ("forward", "evaluation", "backward")
    )
    return next(attempts, len(activity.spans) - 1)


def _judge_failure(
    fit: Fit, record: Record, uncapped: Record | None, length: Length | None
) -> None:
    activity: Activity | None = record.findings
    fit.reason, afterword = record.detail, ""
    if uncapped is not None and not _obstacle(uncapped):
        _note_activity(fit, activity_of(uncapped))
        _measure(fit, uncapped, activity_of(uncapped), 0, length)
        fit.covers = f"The figures are from a second run without the limit. {fit.covers}"
        _without_idle_cache(fit, activity_of(uncapped))
        fit.needed_bytes = fit.peak_device_bytes
    elif activity is not None and fit.basis == "measured":
        _measure(fit, record, activity, 0, length)
        fit.covers, fit.headroom_bytes = "The figures stop at the failure; it needs more.", None
    elif uncapped is not None:
        text = f"How much it needs is unknown. Without the limit: {_obstacle(uncapped)}"
        fit.warnings.append(Notice("capacity", text))
        if uncapped.ending in ("raised", "exited") and not activity_of(uncapped).shortened:
            afterword = f" With more memory it would still fail. {uncapped.detail}"
    fit.verdict = "oom"
    if activity is not None and activity.failures:
        failure = activity.failures[-1]
        fit.oom_line = str(failure.site) if failure.site else None
        fit.peak_phase = fit.peak_phase or peaks.peak_phase(failure.phase)
        fit.incomplete_reasons = gaps.gaps_in_an_oom(activity)
        size = f" when it asked for {format_size(failure.tried)}" if failure.tried else ""
        place = f" at {failure.site}" if failure.site else ""
        fit.reason = f"It ran out of memory {_when(failure)}{size}{place}."
        if leak := max(fit.growth, key=lambda g: g.bytes_per_iteration, default=None):
            fit.reason += f" {_growth_text(leak)}."
    fit.reason += afterword


def _without_idle_cache(fit: Fit, activity: Activity) -> None:
    """The figures on the smallest card that would do."""
    device, reserved = fit.peak_device_bytes or 0, fit.peak_reserved_bytes or 0
    if (least := least_room(fit, activity, above=activity.capacity)) is None or least >= device:
        return
    peak = Peak(
        fit.peak_allocated_bytes or 0, reserved + least - device, device - reserved, "forward", 0
    )
    fit.peak_reserved_bytes, fit.peak_device_bytes = peak.reserved, least
    fit.peak_device_range_bytes = error.device_range(activity, peak)
    fit.headroom_bytes = activity.capacity - least
    fit.breakdown_bytes["fragmentation"] -= device - least


def _when(failure: Failure) -> str:
    step, epoch = failure.position
    if failure.phase == "setup" or (failure.phase in ("evaluation", "saving") and not step):
        return f"in the {failure.phase} phase"
    if failure.phase == "after training":
        return "after training"
    if failure.phase in ("evaluation", "saving", "between epochs"):
        where = (
            "between epochs"
            if failure.phase == "between epochs"
            else f"in the {failure.phase} phase"
        )
        return f"{where} after step {step:,}" + ("" if epoch is None else f" (epoch {epoch:,})")
    return f"in the {failure.phase} phase of {failure.position}"


def _keep_what_was_seen(fit: Fit, record: Record, activity: Activity) -> None:
    _measure(fit, record, activity, _after_recovery(activity), None)
    fit.incomplete_reasons, fit.headroom_bytes = gaps.gaps_in_a_fit(record, activity), None
    total = sum(activity.wall_seconds.values()) or 1
    parts = sorted(activity.wall_seconds.items(), key=lambda item: -item[1])[:3]
    spent = listed([f"{format_duration(s)} {name}" for name, s in parts if s > total / 50])
    fit.reason += (
        f" Until then its peak was {format_size(fit.peak_device_bytes or 0)}, and it spent {spent}."
    )


def _measure(
    fit: Fit, record: Record, activity: Activity, first: int, length: Length | None
) -> None:
    peak = peaks.find_peak(activity, first)
    live = peaks.live_at_peak(activity, peak)
    fit.breakdown_bytes = peaks.breakdown(activity, peak, live)
    fit.phases = peaks.phase_table(activity, first)
    fit.timeline = timeline(activity)
    fit.largest_modules = peaks.largest_modules(live)
    fit.largest_lines = peaks.largest_lines(activity, live)
    fit.covers = coverage.covers(record, activity)
    fit.not_reached = coverage.not_reached(record, activity)
    fit.assumptions += coverage.assumptions(activity)
    peak = _with_growth(fit, activity, peak, first, length)
    fit.peak_allocated_bytes, fit.peak_reserved_bytes = peak.allocated, peak.reserved
    fit.peak_device_bytes, fit.peak_phase = peak.device, peak.phase
    fit.headroom_bytes = activity.capacity - peak.device
    simulated = fit.basis == "simulated"
    low, high = error.device_range(activity, peak) if simulated else (peak.device, peak.device)
    fit.peak_device_range_bytes = (low, high)
    if fit.verdict != "fits":
        return
    # By projection, or on the CPU. A run that was capped got by with less cache.
    if peak.allocated + peak.outside > activity.capacity:
        if simulated or "growth" in fit.breakdown_bytes:
            fit.incomplete_reasons.append(
                "the growth was projected over iterations that did not run"
            )
        fit.verdict, fit.needed_bytes = "oom", peak.device
        fit.reason = fit.reason or f"It took {format_size(peak.device)}, which is over the limit."
    elif high > activity.capacity:
        fit.verdict = "tight"


def _with_growth(
    fit: Fit, activity: Activity, peak: Peak, first: int, length: Length | None
) -> Peak:
    """The peak with what was skipped. Its cache stays as it is, as far as the card has room."""
    room = activity.capacity - peak.outside
    projections = growth.project(activity, room, length)
    highest = peaks.projected_peak(activity, first)
    allocated = max(highest.end.projected, peak.allocated)
    allocated += max((each.extra for each in projections), key=abs, default=0)
    for projection in projections:
        _note_growth(fit, projection, allocated)
    if allocated <= peak.allocated:
        return peak
    reserved = max(min(peak.reserved + allocated - peak.allocated, room), allocated, peak.reserved)
    fit.breakdown_bytes["growth"] = allocated - peak.allocated
    fit.breakdown_bytes["fragmentation"] += reserved - peak.reserved - (allocated - peak.allocated)
    gains = {g.phase: g.bytes_per_iteration * (g.iterations or 1) for g in fit.growth}
    phase = "evaluation" if gains.get("evaluation", 0) > gains.get("training", 0) else peak.phase
    return replace(peak, allocated=allocated, reserved=reserved, phase=phase)


def _growth_text(found: Growth) -> str:
    text = (
        f"Memory grows by {format_size(found.bytes_per_iteration)} in each {found.phase} iteration"
    )
    return text + (f" (allocated at {found.line})" if found.line else "")


def _note_growth(fit: Fit, projection: Projection, peak: int) -> None:
    found = projection.growth
    text, lasts = _growth_text(found), f"runs out after about {found.iterations_that_fit:,}"
    if found.iterations is None:
        if found.iterations_that_fit < _ENDLESS and fit.verdict == "fits":
            fit.verdict = "unknown"
            fit.reason = f"{text} and {lasts}, and nothing says how long the loop is."
        else:
            fit.warnings.append(Notice("growth", f"{text}, and {lasts}."))
    elif found.iterations_that_fit < found.iterations and not projection.is_seen:
        fit.reason = fit.reason or f"{text} and {lasts} of {found.iterations:,}."
        fit.oom_line = fit.oom_line or found.line
    elif found.bytes_per_iteration * found.iterations > _NOTICEABLE * peak:
        text += f". The peak includes all {found.iterations:,} of them."
        fit.warnings.append(Notice("growth", text))
    elif not found.outlives_epoch:
        return
    fit.growth.append(found)
