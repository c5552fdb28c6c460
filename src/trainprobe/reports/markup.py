"""Building blocks for Markdown. Text from the user's code is never read as markup or HTML."""

import re
from collections.abc import Iterable, Sequence

from trainprobe.reports.text import plain

# Inline markup, what makes links and mentions of bare text, and what opens a block.
_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$#@!]|:(?=//)|(?<=www)\.|^[-+=]|(?<=\d)[.)](?= |$)")


def escape(text: object) -> str:
    """One line that shows as it is, also in a table's cell."""
    return _SPECIAL.sub(r"\\\g<0>", plain(" ".join(str(text).split())).plain.strip())


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> str:
    """The first `left` columns hold words, and the rest figures."""
    rule = ["---" if position < left else "--:" for position in range(len(headers))]
    lines = [map(escape, headers), rule, *(map(escape, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def code_block(text: str, language: str = "") -> str:
    """Fenced with more backticks than the text has in a row."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}{language}\n{plain(text).plain.rstrip()}\n{fence}"
