"""What a remedy is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field

from trainprobe.commands.verdict.assess import Assessment, assess
from trainprobe.records.activity import Activity
from trainprobe.records.trial import Change, Trial
from trainprobe.runner.runner import Runner

_WORTHWHILE = 0.97  # of the old peak, for a change that does not improve the verdict


@dataclass
class Tested:
    change: str  # what the user is to do
    assessment: Assessment


@dataclass
class Case:
    """A simulated run that needs help."""

    runner: Runner
    base: Assessment
    epochs: float | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def trial(self) -> Trial:
        return self.base.trial

    @property
    def activity(self) -> Activity:
        return self.base.activity

    def test(self, change: Change) -> Tested | None:
        """None if the changed program fails, or is no better off."""
        change = change.suited(self.trial.target)
        after = assess(self.runner, change.apply(self.trial), self.epochs)
        old, new = self.base.fit, after.fit
        if new.verdict == "unknown":
            return None
        gain = old.severity - new.severity
        before, now = old.peak_device_bytes, new.peak_device_bytes
        smaller = before and now and now < _WORTHWHILE * before
        return Tested(f"{change}.", after) if gain > 0 or (gain == 0 and smaller) else None


@dataclass(frozen=True)
class Recipe:
    """Each file in remedies/ holds one as RECIPE, and gives it its name."""

    attempt: Callable[[Case], Tested | None]
    order: int  # from the least intrusive, which is also how they are combined
    combines: bool = True  # it may be added to others when none is enough alone
    is_slow: Callable[[Case], bool] = lambda case: False  # then it waits until nothing else helps
