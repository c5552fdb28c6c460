"""The place in a target where a search puts its number."""

from collections.abc import Sequence
from dataclasses import replace

from trainprobe.errors import UsageError
from trainprobe.records.trial import Target

_MARKS = ("{batch}", ":batch:")  # notebooks and PowerShell take braces for themselves


def has_placeholder(target: Target) -> bool:
    texts = (*target.args, *target.settings.values())
    return any(mark in text for text in texts for mark in _MARKS)


def with_size(target: Target, size: int) -> Target:
    """The target with `size` in each placeholder. A Job without one gets --batch-size."""
    if has_placeholder(target):
        args = tuple(_filled(word, size) for word in target.args)
        settings = {name: _filled(text, size) for name, text in target.settings.items()}
        return replace(target, args=args, settings=settings)
    if target.kind != "job":
        raise UsageError(
            f"Mark the number to search for with {{batch}} or :batch:, as in `{target.name} "
            "--batch-size {batch}`, or put `--set BATCH={batch}` before the target."
        )
    return with_flag(target, "--batch-size", size)


def with_flag(target: Target, flag: str, value: object) -> Target:
    """The target with this value for a flag, in place of any that it had."""
    return replace(target, args=(*_without(target.args, flag), flag, str(value)))


def refuse_placeholder(target: Target) -> None:
    if has_placeholder(target):
        raise UsageError(
            "{batch} stands for a number that `trainprobe batch` searches for. "
            "Use that command, or write the number."
        )


def _filled(text: str, size: int) -> str:
    for mark in _MARKS:
        text = text.replace(mark, str(size))
    return text


def _without(args: Sequence[str], flag: str) -> list[str]:
    pairs = zip(("", *args), args, strict=False)
    return [word for before, word in pairs if flag not in (before, word.partition("=")[0])]
