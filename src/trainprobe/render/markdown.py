"""Renders a report's blocks as Markdown, for job summaries."""

import re
from collections.abc import Iterable

from trainprobe.render import blocks as b

# Inline markup, what makes links and mentions of bare text, and what opens a block.
_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$#@!]|:(?=//)|(?<=www)\.|^[-+=]|(?<=\d)[.)](?= |$)")


def as_markdown(blocks: Iterable[b.Block]) -> str:
    return "\n\n".join(text for block in blocks if (text := _render(block))) + "\n"


def escape(text: object) -> str:
    """One line that shows as it is, also in a table's cell."""
    return _SPECIAL.sub(r"\\\g<0>", b.literal(" ".join(str(text).split())).strip())


def _render(block: b.Block) -> str:
    match block:
        case b.Answer():
            detail = f"\n\n{escape(block.detail)}" if block.detail else ""
            space = " " * block.text.startswith(" ")
            return f"**{escape(block.word)}**{space}{escape(block.text)}{detail}"
        case b.Heading():
            return f"### {escape(block.text)}"
        case b.Paragraph():
            return escape(block.text)
        case b.Code():
            return (f"{escape(block.title)}\n\n" if block.title else "") + _fenced(block.text)
        case b.Table() if block.rows:
            return _table(block)
        case b.Notes():
            return "\n".join(f"- **{escape(n.label)}** {escape(n.text)}" for n in block.notes)
        case b.Bars() if block.bars and not block.figure_only:
            rows = [(bar.label, bar.text) for bar in block.bars]
            if block.total:
                label, figure, remark = block.total
                rows.append((label, f"{figure} ({remark})" if remark else figure))
            return _table(b.Table([block.title, ""], rows))
    return ""


def _table(block: b.Table) -> str:
    rule = ["---" if b.holds_words(block, i) else "--:" for i in range(len(block.headers))]
    lines = [map(escape, block.headers), rule, *(map(escape, row) for row in block.rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _fenced(text: str) -> str:
    """With more backticks than the text has in a row."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}\n{b.literal(text).rstrip()}\n{fence}"
