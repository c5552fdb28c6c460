"""Warnings and assumptions: sentences that also tell code what they are about."""

from typing import Literal

Kind = Literal[
    "coverage",  # code or data that was not run
    "guess",  # values that were not computed
    "growth",
    "capacity",  # how much memory there is, or is needed
    "batch",
    "ranks",
    "time",
    "input",  # the data loader's pace
]


class Notice(str):
    """It is its sentence, so results hold, compare and save it as any other string."""

    kind: Kind

    def __new__(cls, kind: Kind, sentence: str) -> "Notice":
        notice = super().__new__(cls, sentence)
        notice.kind = kind
        return notice

    def __reduce__(self) -> tuple[object, ...]:
        return Notice, (self.kind, str(self))


def kind_of(sentence: str) -> Kind | None:
    """None for a plain string, as workers and saved results give."""
    return sentence.kind if isinstance(sentence, Notice) else None
