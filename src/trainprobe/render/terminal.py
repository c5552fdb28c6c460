"""Renders a report's blocks for the terminal."""

from collections.abc import Iterable, Iterator

from rich import table as rich_table
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.text import Text

from trainprobe.render import blocks as b

_STYLES = {
    "good": "green", "warn": "yellow", "bad": "red", "unsure": "magenta", "quiet": "dim",
    "strong": "bold", "": "",
}  # fmt: skip
_BAR = 24
_GAPS = 6  # before a table's three columns
_PIPED_WIDTH = 100


def console(stderr: bool = False) -> Console:
    """A log file gets more than a terminal's default 80 columns, so that tables do not fold."""
    made = Console(stderr=stderr, highlight=False, emoji=False, markup=False)
    if not made.is_terminal:
        made.width = max(made.width, _PIPED_WIDTH)
    return made


def show(blocks: Iterable[b.Block], on: Console, before: b.Block | None = None) -> b.Block | None:
    """Returns the last block that was printed, which is `before` for what follows."""
    for block in blocks:
        parts = list(_render(block, on.width))
        together = isinstance(block, b.Answer) and isinstance(before, b.Answer)
        if parts and before and not together:
            on.print()
        for part in parts:  # code is copied, so it is never broken into lines
            _print(part, on, wraps=not isinstance(block, b.Code))
        before = block if parts else before
    return before


def _print(part: RenderableType, on: Console, wraps: bool) -> None:
    if wraps and not on.is_terminal:  # rich pads each line with spaces, which a log would keep
        lines = ("".join(piece.text for piece in line) for line in on.render_lines(part, pad=False))
        part = Text("\n".join(line.rstrip() for line in lines))
    on.print(part, soft_wrap=not wraps)


def as_text(blocks: Iterable[b.Block]) -> str:
    recorder = Console(width=_PIPED_WIDTH, color_system=None, force_jupyter=False)
    with recorder.capture() as captured:
        show(blocks, recorder)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def _text(value: object, tone: b.Tone = "") -> Text:
    return Text(b.literal(value), style=_STYLES[value.tone if isinstance(value, b.Toned) else tone])


def _render(block: b.Block, width: int) -> Iterator[RenderableType]:
    match block:
        case b.Answer():
            word = Text(block.word, style=f"bold {_STYLES[block.tone]}")
            yield Text.assemble(word, _text(block.text))
            if block.detail:
                yield _text(block.detail)
        case b.Heading():
            yield _text(block.text, "strong")
        case b.Paragraph():
            yield _text(block.text)
        case b.Code():
            if block.title:
                yield _text(block.title, "strong")
            yield _text("\n".join(f"  {line}" for line in block.text.splitlines()))
        case b.Table() if block.rows:
            yield _table(block)
        case b.Notes() if block.notes:
            yield _notes(block)
        case b.Bars() if block.bars and not block.figure_only:
            yield _table(_bars(block, width))


def _table(block: b.Table) -> RenderableType:
    grid = rich_table.Table(box=None, header_style="bold", pad_edge=False)
    for column, header in enumerate(block.headers):
        words = b.holds_words(block, column)
        grid.add_column(_text(header), justify="left" if words else "right", overflow="fold")
    for row in block.rows:
        grid.add_row(*map(_text, row))
    return Padding(grid, (0, 0, 0, 2), expand=False)


def _notes(block: b.Notes) -> RenderableType:
    grid = rich_table.Table.grid(padding=(0, 1))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for note in block.notes:
        grid.add_row(_text(note.label, note.tone), _text(note.text))
    return grid


def _bars(block: b.Bars, width: int) -> b.Table:
    """The bars get shorter before a label is folded."""
    words = max(len(bar.label) for bar in block.bars) + max(len(bar.text) for bar in block.bars)
    full = min(max(width - words - _GAPS, _BAR // 3), _BAR)
    longest = max(bar.value for bar in block.bars) or 1
    rows: list[tuple[object, ...]] = [
        (bar.label, bar.text, b.Toned("#" * round(full * bar.value / longest), "quiet"))
        for bar in block.bars
    ]
    if block.total:
        label, figure, remark = block.total
        rows.append((b.Toned(label, "strong"), b.Toned(figure, "strong"), remark))
    return b.Table([block.title, "", ""], rows, words=[2])
