"""Changes to what a program is given. Those that need a hook stand where they are used."""

from dataclasses import dataclass, replace

from trainprobe.errors import UsageError
from trainprobe.records.trial import Change, Target, Trial

MARKS = ("{batch}", ":batch:")  # notebooks and PowerShell take braces for themselves
LENGTH_MARKS = {"epochs": ("{epochs}", ":epochs:"), "steps": ("{steps}", ":steps:")}


@dataclass(frozen=True)
class Flag(Change):
    """This value for a flag, in place of any that it had."""

    name: str
    value: object

    def __str__(self) -> str:
        return f"Pass {self.name} {self.value}"

    def edit(self, target: Target) -> Target:
        pairs = zip(("", *target.args), target.args, strict=False)
        rest = (word for before, word in pairs if self.name not in (before, word.partition("=")[0]))
        return replace(target, args=(*rest, self.name, str(self.value)))


@dataclass(frozen=True)
class Argument(Change):
    """A new value for an argument, where it stands."""

    index: int
    key: str  # as it is typed before the value: "-b " is a word of its own, "size=" is not
    value: object

    def __str__(self) -> str:
        return f"Pass {self.key}{self.value}"

    def edit(self, target: Target) -> Target:
        args = list(target.args)
        args[self.index] = f"{self.key if self.key.endswith('=') else ''}{self.value}"
        return replace(target, args=tuple(args))


@dataclass(frozen=True)
class Constant(Change):
    """As with --set."""

    name: str
    value: object

    def __str__(self) -> str:
        return f"Set {self.name} = {self.value}"

    def edit(self, target: Target) -> Target:
        return replace(target, settings={**target.settings, self.name: str(self.value)})


@dataclass(frozen=True)
class Variable(Change):
    name: str
    value: str

    def __str__(self) -> str:
        return f"Run with {self.name}={self.value} in the environment"

    def apply(self, trial: Trial) -> Trial:
        environment = {**trial.environment, self.name: self.value}
        return replace(super().apply(trial), environment=environment)


@dataclass(frozen=True)
class Size(Change):
    """A number in each placeholder. A Job without one gets --batch-size."""

    value: int

    def __str__(self) -> str:
        return f"Use the size {self.value}"

    def edit(self, target: Target) -> Target:
        if has_placeholder(target):
            return _filled(target, MARKS, self.value)
        if target.kind != "job":
            raise UsageError(
                f"Mark the number to search for with {{batch}} or :batch:, as in `{target.name} "
                "--batch-size {batch}`, or put `--set BATCH={batch}` before the target."
            )
        return Flag("--batch-size", self.value).edit(target)


@dataclass(frozen=True)
class RunLength(Change):
    """A number in each {epochs} or {steps}."""

    unit: str
    value: int

    def __str__(self) -> str:
        return f"Run {self.value} {self.unit}"

    def edit(self, target: Target) -> Target:
        return _filled(target, LENGTH_MARKS[self.unit], self.value)


def has_placeholder(target: Target, marks: tuple[str, ...] = MARKS) -> bool:
    texts = (*target.args, *target.settings.values())
    return any(mark in text for text in texts for mark in marks)


def length_marks(target: Target) -> list[str]:
    return [unit for unit, marks in LENGTH_MARKS.items() if has_placeholder(target, marks)]


def _filled(target: Target, marks: tuple[str, ...], value: int) -> Target:
    def fill(text: str) -> str:
        for mark in marks:
            text = text.replace(mark, str(value))
        return text

    settings = {name: fill(text) for name, text in target.settings.items()}
    return replace(target, args=tuple(map(fill, target.args)), settings=settings)
