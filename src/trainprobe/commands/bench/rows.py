"""From raw timings to rows, and to the mode to use."""

from typing import Literal

from trainprobe.commands.bench.mode_code import code_for
from trainprobe.records.bench import Recommendation, Row
from trainprobe.records.bench_trials import Contest, ModeTimes
from trainprobe.records.modes import STRICT
from trainprobe.ties import FEWEST_ROUNDS, quartiles, versus

_FP16_MAX = 65504.0
_SAFE_HEADROOM = 4.0  # activations grow in training, and other inputs give larger ones
_NOISY = 0.25  # the interquartile range, as a share of the median
_PREDICTED_TIE = 1.05  # predictions of one model err together, but not this closely


def rows_of(contest: Contest, device: str, simulated: bool) -> list[Row]:
    basis: Literal["simulated", "measured"] = "simulated" if simulated else "measured"
    rows = []
    for timing in contest.timings:
        row = Row(contest.case, timing.mode.name, contest.batch_size, contest.step, device, basis)
        row.status, row.emulated, row.note = timing.status, timing.emulated, timing.note
        row.max_error, row.max_absolute_error = timing.error, timing.absolute_error
        row.peak_bytes = timing.peak_bytes
        if timing.mode.narrow == "fp16" and contest.largest_activation:
            row.fp16_headroom = _FP16_MAX / contest.largest_activation
        if _is_timed(timing):
            _add_speed(row, timing, contest)
        rows.append(row)
    return rows


def recommend(contest: Contest, device: str, kind: str, tolerance: float) -> Recommendation:
    """The fastest mode within the tolerance; of those that nothing beats, the plainest."""
    sound = [each for each in contest.timings if each.status == "ok" and _is_timed(each)]
    # The time model knows too little of what emulation costs to favour it.
    sound = [each for each in sound if not (each.predicted and each.emulated)] or sound
    allowed = [each for each in sound if _is_within(each, tolerance)]
    advice = Recommendation(contest.case, contest.batch_size, device, None, "")
    if not sound:
        advice.reason = "No mode ran with finite values."
        return advice
    # Without a reference, only strict fp32 is known to be accurate.
    unmeasured = all(each.error is None for each in sound)
    if unmeasured and (not allowed or any(each.predicted for each in sound)):
        allowed = sound
    if not allowed:
        advice.reason = f"No mode was shown to be within the tolerance of {tolerance:g}."
        return advice
    fastest = min(allowed, key=_median)
    unbeaten = [a for a in allowed if all(_standing(a, b) != "slower" for b in allowed)]
    best = min(unbeaten, key=lambda each: (each.mode.changes, _median(each)), default=fastest)
    best = fastest if _is_undecided(fastest) else best
    advice.mode, advice.code = best.mode.name, code_for(best.mode, kind, contest.step)
    advice.accuracy_measured = best.error is not None
    advice.reason = " ".join(_reasons(contest, best, fastest, sound, tolerance))
    return advice


def warnings_about(contest: Contest) -> list[str]:
    found = []
    place = f"{contest.case} at batch {contest.batch_size}"
    timed = [each.seconds for each in contest.timings if each.seconds]
    if len(timed) > 1 and (rounds := min(map(len, timed))) < FEWEST_ROUNDS:
        found.append(
            f"{place} got only {rounds} rounds, too few to tell modes apart. Raise --timeout."
        )
    if any(high - low > _NOISY * middle for low, middle, high in map(quartiles, timed)):
        found.append("Some timings vary by over 25%. Close other programs for sharper figures.")
    if _is_near_overflow(contest) and any(t.mode.narrow == "fp16" for t in contest.timings):
        found.append(
            f"In {place}, {contest.largest_layer} reaches {contest.largest_activation:,.0f}, "
            "and fp16 ends at 65,504. bf16 has the range of fp32."
        )
    return found


def _add_speed(row: Row, timing: ModeTimes, contest: Contest) -> None:
    low, seconds, high = timing.predicted or quartiles(timing.seconds)
    row.ms_per_batch, row.ms_per_batch_range = seconds * 1e3, (low * 1e3, high * 1e3)
    row.ms_per_sample = seconds * 1e3 / row.batch_size
    row.samples_per_second = row.batch_size / seconds
    row.tflops = contest.flops / seconds / 1e12 if contest.flops else None
    row.rounds = len(timing.seconds)
    if timing.first_seconds is not None:
        row.setup_seconds = max(timing.first_seconds - seconds, 0.0)
    baseline = _baseline(contest)
    row.speedup = _median(baseline) / seconds
    if timing is baseline:
        row.standing = "baseline"
    elif not _is_undecided(timing):
        row.standing = _standing(timing, baseline)


def _reasons(
    contest: Contest, best: ModeTimes, fastest: ModeTimes, sound: list[ModeTimes], tolerance: float
) -> list[str]:
    baseline, reasons = _baseline(contest), []
    if _is_undecided(best) and len(sound) > 1:
        reasons.append("It had the best time, but in too few rounds to rule out noise.")
    elif _standing(best, baseline) == "faster":
        verb = "Predicted to be" if best.predicted else "It is"
        speedup = _median(baseline) / _median(best)
        reasons.append(f"{verb} {speedup:.2f}x as fast as {baseline.mode.name}.")
    elif best is fastest:
        reasons.append("No mode that qualifies is faster.")
    if best.mode != fastest.mode:
        reasons.append(f"It ties with {fastest.mode.name}, and changes less.")
    if best.error is None and best.mode != STRICT:
        reasons.append("Its accuracy was NOT measured, so this is on speed alone.")
    elif best.error:
        reasons.append(f"Its error is {best.error:.1e}, within {tolerance:g}.")
    quickest = min(sound, key=_median)
    if _standing(quickest, best) == "faster":
        fault = "is unknown" if quickest.error is None else f"of {quickest.error:.1e} is too large"
        reasons.append(f"{quickest.mode.name} is faster, but its error {fault}.")
    if best.mode.narrow == "fp16" and _is_near_overflow(contest):
        reasons.append(f"{contest.largest_layer} is close to overflowing in fp16.")
    return reasons or ["No mode that qualifies is faster."]


def _is_timed(timing: ModeTimes) -> bool:
    return bool(timing.seconds or timing.predicted)


def _is_undecided(timing: ModeTimes) -> bool:
    return 0 < len(timing.seconds) < FEWEST_ROUNDS


def _is_within(timing: ModeTimes, tolerance: float) -> bool:
    return timing.mode == STRICT or (timing.error is not None and timing.error <= tolerance)


def _is_near_overflow(contest: Contest) -> bool:
    return (contest.largest_activation or 0) * _SAFE_HEADROOM > _FP16_MAX


def _median(timing: ModeTimes) -> float:
    return (timing.predicted or quartiles(timing.seconds))[1]


def _baseline(contest: Contest) -> ModeTimes:
    """Strict fp32, or else the first mode that has a time."""
    timed = [each for each in contest.timings if _is_timed(each)]
    return next((each for each in timed if each.mode == STRICT), timed[0])


def _standing(ours: ModeTimes, theirs: ModeTimes) -> Literal["faster", "slower", "tie"]:
    if ours.predicted is None:
        return versus(ours.seconds, theirs.seconds)
    ratio = _median(ours) / _median(theirs)
    return "slower" if ratio > _PREDICTED_TIE else "faster" if ratio < 1 / _PREDICTED_TIE else "tie"
