"""Comparing a resumed run with runs that were never interrupted."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

from trainprobe.records.check_trials import Kind, Mark, Snapshot, StateHistory
from trainprobe.records.checks import Check, Resume, Status
from trainprobe.records.wording import count, listed

# A random state that differs is only a fault once it changes something else.
_COMPARED = tuple(kind for kind in get_args(Kind) if kind != "random")
_RESTORED = ("weights", "optimizer", "scheduler", "scaler", "copy")  # exactly, whatever the noise
_POOLED = ("weights", "optimizer", "buffers", "copy")  # single tensors can be all noise
_SAME_NUMBER = 1e-9  # a schedule that is recomputed, not stepped, differs in the last digits
_UNSAMPLED = 1e-7  # stands for a difference that lies between the sampled elements
_NOISE_FACTOR, _NOISE_FLOOR, _TOO_NOISY = 10, 1e-5, 1e-2
_LOOK_AHEAD = 3  # steps

_TITLES = {
    "weights": "the weight {name}",
    "optimizer": "the optimizer's {name}",
    "scheduler": "the learning-rate schedule, in {name}",
    "scaler": "the GradScaler's {name}",
    "batch": "the batch",
    "buffers": "the buffer {name}",
    "loss": "the loss",
    "copy": "the running copy {name}",
}
_ADVICE = {
    "weights": "The model's state_dict is not restored, or the arguments load another checkpoint.",
    "optimizer": "Save and load optimizer.state_dict().",
    "scheduler": "Save and load scheduler.state_dict(), and save it after scheduler.step().",
    "scaler": "Save and load scaler.state_dict().",
    "batch": "Restore the position in the data and the state of whatever shuffles it, and seed "
    "whatever is drawn at start-up, such as a split.",
    "buffers": "Save and load the model's whole state_dict.",
    "loss": "Some state outside the checkpoint affects it.",
    "copy": "Save and load the averaged model too.",
}


class Difference(NamedTuple):
    kind: Kind
    name: str
    size: float
    expected: Mark | None
    found: Mark | None


@dataclass
class Interruption:
    """The runs behind one test of resuming."""

    at: int  # optimizer steps before the checkpoint
    straight: StateHistory
    interrupted: StateHistory  # wrote the checkpoint, and stopped before the next step
    resumed: StateHistory
    straight_ended: bool  # by itself
    resumed_ended: bool
    repeat: StateHistory | None = None  # a second straight run, for the noise after the checkpoint
    _noises: dict[int, dict[Kind, float]] = field(default_factory=dict)

    def needs_repeat(self) -> bool:
        """Whether there is a difference that noise might explain."""
        check, _ = self.judge()
        return check.status != "pass" and self._unrestored() is None

    def judge(self) -> tuple[Check, Resume]:
        evidence = Resume(self.at, 0, _size(self._noise(0)))

        def answer(status: Status, detail: str) -> tuple[Check, Resume]:
            return Check("resume", status, detail), evidence

        if found := self._unrestored():
            evidence.first_difference = _title(found)
            return answer("fail", self._explain(found, 0))
        for step in range(min(len(self.resumed.snapshots), self._steps_after)):
            noise = self._noise(step)
            if max(noise.get("batch", 0), noise.get("loss", 0)) > _TOO_NOISY:
                if step > 1:
                    return answer("pass", self._passed(evidence))
                return answer("skip", _NOISY)
            found = self._first_beyond(step)
            evidence.noise = max(evidence.noise or 0, _size(noise) or 0)
            size = _size({d.kind: d.size for d in self._differences(step)})
            evidence.max_difference = size and max(evidence.max_difference or 0, size)
            if found:
                evidence.first_difference = _title(found)
                return answer("fail", self._explain(found, step))
            evidence.steps_compared += 1
        if mismatch := self._length_mismatch():
            evidence.first_difference = "the number of steps"
            return answer("fail", mismatch)
        return answer("pass", self._passed(evidence))

    @property
    def _steps_after(self) -> int:
        return sum(step >= self.at for step in self.straight.snapshots)

    def _expected(self, step: int) -> Snapshot:
        return (self.straight if step else self.interrupted).snapshots[self.at + step]

    def _differences(self, step: int) -> list[Difference]:
        found = differences(self._expected(step), self.resumed.snapshots[step])
        return [d for d in found if d.kind != "copy" or self._keeps_changing(d.name)]

    def _keeps_changing(self, name: str) -> bool:
        """A moving average does. A copy of the best model so far does not."""
        marks = [snapshot.get(("copy", name)) for snapshot in self.straight.snapshots.values()]
        return len(set(marks)) >= max(min(len(marks), 3), len(marks) // 6, 2)

    def _unrestored(self) -> Difference | None:
        found = self._differences(0) if self.resumed.snapshots else []
        return next((each for each in found if each.kind in _RESTORED), None)

    def _noise(self, step: int) -> dict[Kind, float]:
        other = self.repeat if step else self.interrupted
        index = self.at + step
        if other is None or index not in other.snapshots.keys() & self.straight.snapshots.keys():
            return {}
        if step not in self._noises:
            found = differences(self.straight.snapshots[index], other.snapshots[index])
            self._noises[step] = {each.kind: each.size for each in found}
        return self._noises[step]

    def _first_beyond(self, step: int) -> Difference | None:
        # Two noisy runs can agree at one step by chance, so its neighbours count too.
        noises = [self._noise(near) for near in range(step + _LOOK_AHEAD + 1)]
        for found in self._differences(step):
            sizes = [noise.get(found.kind, 0) for noise in noises]
            usual = max([*sizes[: step + 1], *(size for size in sizes if size <= _TOO_NOISY)])
            if not any(noises) or found.size > max(_NOISE_FACTOR * usual, _NOISE_FLOOR):
                return found
        return None

    def _length_mismatch(self) -> str:
        taken, wanted = len(self.resumed.snapshots), self._steps_after
        if (self.resumed_ended and taken < wanted) or (self.straight_ended and taken > wanted):
            amount = "more than that" if taken > wanted else count(taken, "step")
            known = "" if self.straight_ended else "at least "
            return (
                f"After its checkpoint the run goes on for {known}{count(wanted, 'step')}, "
                f"but resumed it takes {amount}. "
                "Look at the step or epoch that it starts from."
            )
        return ""

    def _lost_generators(self, step: int) -> list[str]:
        expected, found = self._expected(step), self.resumed.snapshots[step]
        names = [name for kind, name in expected if kind == "random"]
        lost = [name for name in names if expected["random", name] != found.get(("random", name))]
        return [name for name in lost if name in self.straight.drawn]

    def _explain(self, found: Difference, step: int) -> str:
        when = f"{count(step, 'step')} later" if step else "at once"
        text = (
            f"Resumed after step {self.at}, the run departs {when}: {_title(found)} {_how(found)}."
        )
        lost = self._lost_generators(step)
        if found.kind in ("batch", "buffers", "loss") and lost:
            advice = f"The random state of {listed(lost)} is not restored: save and load it too."
            order = " Also restore the position in the data." * (found.kind == "batch")
            return f"{text} {advice}{order}"
        if step and found.kind in ("weights", "optimizer"):
            return f"{text} {_ADVICE['loss']}"
        if "dtype" in _how(found):
            return f"{text} load_state_dict casts state to the weights' dtype: cast it back."
        return f"{text} {_ADVICE[found.kind]}"

    def _passed(self, evidence: Resume) -> str:
        steps = count(evidence.steps_compared, "step")
        if not evidence.noise and not evidence.max_difference:
            return f"Resumed after step {self.at} in a new process: bit-identical for {steps}."
        return (
            f"Resumed after step {self.at} in a new process: the state is restored exactly, and "
            f"{steps} agree within the noise between two runs ({evidence.noise or 0:.1g})."
        )


_NOISY = (
    "The saved state is restored exactly, but two uninterrupted runs already differ too much to "
    "compare what follows. Seed every generator that the program uses."
)


def differences(expected: Snapshot, found: Snapshot) -> list[Difference]:
    """For each kind that differs, in order of cause: its first difference, and the kind's size."""
    result = []
    for kind in _COMPARED:
        names = [name for each, name in expected | found if each == kind]
        pairs = [(name, expected.get((kind, name)), found.get((kind, name))) for name in names]
        if kind in ("scheduler", "scaler", "copy"):  # these may be built differently on resuming
            pairs = [pair for pair in pairs if None not in pair]
        unequal = [(name, a, b) for name, a, b in pairs if distance([(a, b)]) > _SAME_NUMBER]
        if unequal:
            if kind in _POOLED:
                size = distance([(a, b) for _, a, b in pairs])
            else:
                size = max(distance([(a, b)]) for _, a, b in unequal)
            result.append(Difference(kind, unequal[0][0], size, *unequal[0][1:]))
    return result


def distance(pairs: list[tuple[Mark | None, Mark | None]]) -> float:
    """The relative distance of the samples; infinite where no number could express it."""
    gap = norm = 0.0
    differs = False
    for a, b in pairs:
        if a is None or b is None:
            return math.inf
        norm += sum(x * x for x in a.sample if math.isfinite(x))
        if a[:2] == b[:2]:
            continue
        if not a.sample or len(a.sample) != len(b.sample) or (a.digest and a.form != b.form):
            return math.inf
        differs |= a.digest != b.digest
        gap += sum((x - y) * (x - y) for x, y in zip(a.sample, b.sample, strict=True) if x != y)
    size = math.sqrt(gap / norm) if norm else math.inf if gap else 0.0
    return math.inf if math.isnan(size) else max(size, _UNSAMPLED * differs)


def _size(sizes: dict[Kind, float]) -> float | None:
    largest = max(sizes.values(), default=0.0)
    return largest if math.isfinite(largest) else None


def _title(found: Difference) -> str:
    return _TITLES[found.kind].format(name=found.name)


def _how(found: Difference) -> str:
    a, b = found.expected, found.found
    if a is None or b is None:
        return "differs" if a is None or found.kind in ("batch", "loss") else "is missing"
    if len(a.sample) == len(b.sample) == 1 and (a.form == b.form or not a.digest):
        return f"is {b.sample[0]:.6g} instead of {a.sample[0]:.6g}"
    dtypes = a.form.split()[0], b.form.split()[0]
    return f"has dtype {dtypes[1]} instead of {dtypes[0]}" if dtypes[0] != dtypes[1] else "differs"
