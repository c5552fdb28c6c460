"""Runs the program as `fit` does, with the checks that need all of it listening."""

import math
import time
from dataclasses import replace
from typing import Any, NoReturn, cast

import torch
from torch import nn

from trainprobe.records.activity import Activity
from trainprobe.records.check_trials import Follow, Followed
from trainprobe.records.checks import Check
from trainprobe.records.record import Record
from trainprobe.records.trial import Observe, Trial
from trainprobe.worker.channel import Channel
from trainprobe.worker.hooks.listener import Listener
from trainprobe.worker.launch.run import run_target
from trainprobe.worker.pace import branches
from trainprobe.worker.pace.budget import Budget
from trainprobe.worker.pace.rewrite import pace_loops
from trainprobe.worker.tasks import observe
from trainprobe.worker.tasks.check.session import seed_all
from trainprobe.worker.tasks.check.torch_warnings import TorchWarnings
from trainprobe.worker.tasks.check.whole_run import crashes, schedule
from trainprobe.worker.tasks.check.whole_run.heading import steps_to_see
from trainprobe.worker.tasks.check.whole_run.limits import Limits
from trainprobe.worker.tasks.check.whole_run.loaders import Loaders
from trainprobe.worker.tasks.check.whole_run.modes import Modes
from trainprobe.worker.tasks.check.whole_run.rates import Curve, Rates

_READING = 2.5  # seconds for each loader
_LONGEST = {True: 40.0, False: 12.0}  # seconds after the first update, by whether calls are skipped
_now = time.perf_counter  # the real one


def follow(trial: Trial[Follow], channel: Channel) -> Record[Followed]:
    run = _Run(trial, channel)
    watcher = run.watcher
    outcome = run_target(trial.target, transform=pace_loops, device=watcher.device.kind)
    record = observe.conclude(run.observed, watcher, outcome.record(), outcome.error)
    return run.filled(record, outcome.error)


class _Relay:
    """Adds our findings to the records that the watcher sends by itself."""

    def __init__(self, channel: Channel, run: "_Run") -> None:
        self._channel, self._run = channel, run

    def finish(self, record: Record[Any]) -> NoReturn:
        try:
            record = self._run.filled(record, None)
        except Exception as error:
            self._channel.fail(error)
        self._channel.finish(record)

    def partial(self, record: Record[Any]) -> None:
        self._channel.partial(self._run.filled(record, None))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._channel, name)


class _Run(Listener):
    def __init__(self, trial: Trial[Follow], channel: Channel) -> None:
        self.observed, self._task, self._began = trial.doing(Observe()), trial.task, _now()
        relay = cast(Channel, _Relay(channel, self))
        watcher = observe.start_watching(self.observed, relay, counts_memory=False)
        self.watcher, thorough = watcher, trial.options.thorough
        seconds = min(math.inf if thorough else _READING, trial.timeout / 8)
        self._loaders = Loaders(watcher, seconds)
        self._limits = Limits(watcher, self._loaders)
        self._modes, self._rates = Modes(watcher), Rates(watcher)
        self._warnings = TorchWarnings(watcher.hooks)
        self._budget = Budget(
            math.inf if thorough else trial.task.seconds or _LONGEST[watcher.replays]
        )
        self._limits.install()
        watcher.hooks.listen(self._limits, self._modes, self._rates, self)
        if trial.task.reads_data:
            watcher.on_batches = self._loaders.open
        skipping = watcher.hooks.run_module
        watcher.hooks.run_module = lambda call, module, args, kwargs: (
            call(module, *args, **kwargs)
            if self._limits.is_new
            else skipping(call, module, args, kwargs)
        )
        torch.compiler.set_stance("force_eager")
        seed_all(trial.task.seed)

    def called(self, model: nn.Module, args: Any, kwargs: Any, with_gradients: bool) -> None:
        if self.watcher.activity.updates:
            self._budget.start()
        is_near_timeout = _now() - self._began > 0.9 * self.observed.timeout
        if is_near_timeout or self._budget.seconds() > self._budget.limit:
            self.watcher.pacer.stop("its time was up")

    def filled(self, record: Record[Any], error: BaseException | None) -> Record[Followed]:
        activity: Activity = record.findings or Activity()
        limits, loaders = self._limits, self._loaders
        # The supervisor has no use for the memory.
        slim = replace(activity, spans=[], allocations=[], segments=[], operators=[], steps=[])
        is_made_up = self.watcher.replays or activity.shortened  # its scores are not the real run's
        found = Followed(slim, _steps(activity, record, is_made_up))
        faults, warnings = loaders.findings(limits.handles_flaws)
        has_flaws = any(each.survey and each.survey.flaws for each in loaders.sources.values())
        unexplained = () if limits.handles_flaws or has_flaws else limits.flaws.values()
        found.data_faults = [*limits.sentences(), *faults, *unexplained]
        found.data, found.batches_checked = loaders.reads(), limits.batches
        found.unread = [str(each) for each in loaders.sources.values() if each.survey is None]
        found.untried = loaders.untried() if activity.shortened else 0
        found.data_warnings, found.warnings = warnings, self._warnings.sentences()
        if error is not None:
            is_certain = limits.has_raised or activity.is_in_short_batch
            crash = crashes.describe(error, self.watcher, loaders.last_fed())
            fed = loaders.last_fed() if limits.has_raised else crash.fed
            found.crash = crash._replace(is_certain=is_certain, fed=fed)
        self._add_learning(found, is_made_up)
        return replace(record, findings=found)

    def _add_learning(self, found: Followed, is_made_up: bool) -> None:
        curves = self._rates.curves(found.steps)
        found.rates = [schedule.shown(curve) for curve in curves]
        found.learning = [Check("learning", "fail", fault) for fault in self._modes.faults]
        for curve in curves:
            is_guessed = is_made_up and (curve.follows_scores or branches.compares_scores())
            if curve.follows_scores and is_guessed and curve is curves[0]:
                curve, is_guessed = self._with_real_scores(curve)
            steps = None if curve.is_partial else found.steps
            found.learning.append(check := schedule.judge(curve, steps, is_guessed))
            if check.status == "skip" and (wanted := steps_to_see(curve, steps)):
                found.too_short_by = max(found.too_short_by, wanted / curve.exact_until)

    def _with_real_scores(self, curve: Curve) -> tuple[Curve, bool]:
        """A plateau only lowers the rate, so the first steps can show that it dies."""
        real = replace(curve, points=[])
        for step, rate in enumerate(self._task.real_rates):
            real.add(step, rate)
        if len(real.points) < 2:
            return curve, True
        return replace(real, end=curve.end, exact_until=real.end), False


def _steps(activity: Activity, record: Record[Any], is_made_up: bool) -> int | None:
    """Of the real run. One that was stopped is taken to go on as it began."""
    if any(loop.is_open_ended and loop.trains for loop in activity.loops):
        return None
    outermost = [loop for loop in activity.loops if loop.parent is None and loop.trains]
    if record.ending == "finished":
        left_early = any(p.iterations < (p.length or 0) * p.passes for p in outermost)
        by_a_score = is_made_up and (branches.compares_scores() or activity.epochs)
        return None if left_early and by_a_score else max(activity.position.step, activity.updates)
    loop = next((each for each in outermost if each.is_unfinished), None)
    if loop is None or not loop.length or loop.iterations < 2 or loop.passes > 1:
        return None
    return round(activity.position.step * loop.length / loop.iterations)
