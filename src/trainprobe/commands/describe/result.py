"""Results: the answers that commands print, save as JSON and return to Python."""

import dataclasses
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from trainprobe.records.results import Fit
from trainprobe.render import html, markdown
from trainprobe.render.blocks import Block, Heading

SCHEMA = 1

_NUMBERS = re.compile(r"\[\n([\s\d.,e+-]+)\]")  # a list of them goes on one line


@dataclass(kw_only=True)
class Result:
    """What every command's result has."""

    schema: int = SCHEMA
    command: str
    target: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    protection: str = ""  # what guarded the user's files
    redirected: list[str] = field(default_factory=list)  # files that the program tried to change
    strict: bool = False  # a yes that is not complete has the exit status 3

    @property
    def exit_status(self) -> int:
        """0 for yes, 1 for no, 3 for cannot tell."""
        raise NotImplementedError

    def strictly(self, status: int, answers: Iterable[Fit]) -> int:
        """The status under --strict, if that was given."""
        is_doubtful = self.strict and status == 0 and not all(each.complete for each in answers)
        return 3 if is_doubtful else status

    def to_json(self) -> str:
        text = json.dumps(_finite(dataclasses.asdict(self)), indent=2)
        return _NUMBERS.sub(lambda match: f"[{' '.join(match[1].split())}]", text) + "\n"

    def blocks(self) -> Iterable[Block]:
        """The report, which every format renders."""
        raise NotImplementedError

    def to_html(self) -> str:
        """A page that needs no other file."""
        versions = ", ".join(f"{name} {value}" for name, value in self.environment.items())
        return html.as_page(list(self.blocks()), self._title(), versions)

    def to_markdown(self) -> str:
        return markdown.as_markdown([Heading(self._title()), *self.blocks()])

    def __str__(self) -> str:
        # Importing rich draws a random number, and asking a question must not change the caller's.
        from trainprobe.render import terminal

        return terminal.as_text(list(self.blocks()))

    def _repr_html_(self) -> str:
        return html.as_fragment(list(self.blocks()))

    def _title(self) -> str:
        return f"trainprobe {self.command} {self.target}".strip()

    def __init_subclass__(cls) -> None:
        cls.__repr__ = Result.__str__  # type: ignore[method-assign, assignment]


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, and a diverged loss must not cost the user their result."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
