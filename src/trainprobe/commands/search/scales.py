"""Runs one size, and says where it stands against the limit on memory."""

from dataclasses import replace

from trainprobe.commands.search import reach
from trainprobe.commands.search.sizes import Outcome, Probe
from trainprobe.commands.verdict.assess import Assessment, assess
from trainprobe.commands.verdict.room import wanted_room
from trainprobe.commands.verdict.ruling import with_capacity
from trainprobe.records.activity import Activity
from trainprobe.records.results import Fit
from trainprobe.records.trial import Trial
from trainprobe.runner.runner import Runner

REAL_SHARE = 0.95  # a measured verdict has no margin of its own, and no two real runs are alike
_FIXED = ("weights", "optimizer_state", "context")
_JUST_OVER = 1.001


class Scales:
    def __init__(self, runner: Runner, fraction: float, epochs: float | None) -> None:
        self._runner, self._fraction, self._epochs = runner, fraction, epochs
        self._capacity: int | None = None  # of a real device

    def run(self, trial: Trial, explains: bool) -> Assessment:
        """`explains` asks how much a simulated run that fails would have needed."""
        if trial.gpu is None:
            return self._measure(trial)
        assessment = assess(self._runner, replace(trial, explain_oom=explains), self._epochs)
        return replace(assessment, trial=replace(assessment.trial, explain_oom=True))

    def probe(self, size: int, assessment: Assessment) -> Probe:
        fit, outcome = assessment.fit, self.objection(size, assessment)[0]
        peak, capacity = fit.peak_device_bytes, fit.capacity_bytes
        is_partial = fit.basis == "measured" and outcome != "good"
        fell_back = fit.verdict != "oom" and reach.fell_back(assessment.activity, size)
        if not (peak and capacity) or outcome == "error" or is_partial or fell_back:
            return Probe(size, outcome)
        if fit.basis == "measured":
            load = _steady_peak(assessment.activity) / self._budget(capacity)
        else:
            load = wanted_room(fit, assessment.activity) / capacity
            if self._fraction < 1:
                load = max(load, peak / self._fraction / capacity)
        fixed = sum(fit.breakdown_bytes.get(name, 0) for name in _FIXED)
        return Probe(size, outcome, load, load * fixed / peak)

    def objection(self, size: int, assessment: Assessment) -> tuple[Outcome, str]:
        """The text is for a size that is ruled out although its verdict is fits."""
        fit, activity = assessment.fit, assessment.activity
        if fit.verdict != "fits":
            return "error" if fit.verdict == "unknown" else "over", ""
        if reach.never_trained(activity):
            return "error", "It never stepped its optimizer. Is there less data than one batch?"
        if reach.fell_back(activity, size):
            return "over", "It caught an out-of-memory error, so this size did not run."
        allowed = self._fraction * (fit.capacity_bytes or 0)
        if fit.basis == "simulated" and (fit.peak_device_bytes or 0) > allowed:
            return "over", f"It takes more than {self._fraction * 100:g}% of the memory."
        return "good", ""

    def _budget(self, capacity: int) -> int:
        return int(capacity * min(self._fraction, REAL_SHARE))

    def _measure(self, trial: Trial) -> Assessment:
        """Run under a cap. Peaks alone would mislead: caches and cuDNN take whatever is free."""
        if self._capacity is None:
            first = assess(self._runner, trial, self._epochs)
            self._capacity = capacity = first.fit.capacity_bytes
            peak = first.fit.peak_device_bytes or 0
            if not capacity or first.fit.verdict != "fits" or peak <= self._budget(capacity):
                return first
            return self._measure(trial)
        capped = replace(trial, memory_bytes=self._budget(self._capacity))
        assessment = assess(self._runner, capped, self._epochs)
        return replace(assessment, trial=trial, fit=with_capacity(assessment.fit, self._capacity))


def overturned(guess: Probe, probe: Probe, before: Fit, after: Fit) -> Probe:
    """At the limit, fragmentation jumps from size to size. So the curve follows the tensors."""
    if not (probe.load and guess.load and before.peak_allocated_bytes):
        return probe
    rise = (after.peak_allocated_bytes or 0) / before.peak_allocated_bytes
    return replace(probe, load=min(max(guess.load * rise, _JUST_OVER), probe.load))


def _steady_peak(activity: Activity) -> int:
    """Without the first step, in which cudnn.benchmark tries out its largest workspaces."""
    spans = [span for span in activity.spans if span.update] or activity.spans
    return max(span.end.peak_allocated + span.end.outside for span in spans)
