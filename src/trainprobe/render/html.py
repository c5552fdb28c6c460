"""Renders a report's blocks as HTML with inline SVG: one file, no scripts, nothing fetched."""

import functools
from collections.abc import Sequence
from typing import Any

from trainprobe.render import blocks as b
from trainprobe.render import geometry


def as_page(blocks: Sequence[b.Block], title: str, footer: str) -> str:
    return _render("page.html", blocks, title=title, footer=footer)


def as_fragment(blocks: Sequence[b.Block]) -> str:
    """For a notebook. Its details are folded away, and its styles reach nothing outside it."""
    return _render("report.html", blocks)


def _render(template: str, blocks: Sequence[b.Block], **more: str) -> str:
    first, details = b.split(blocks)
    return _templates().get_template(template).render(first=first, details=details, **more)


@functools.cache
def _templates() -> Any:
    import jinja2  # here, so that commands which write no HTML start sooner

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trainprobe.render"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if hasattr(value, "__html__") else b.literal(value),
    )
    environment.globals |= {"geometry": geometry, "holds_words": b.holds_words}
    environment.filters["kind"] = lambda block: type(block).__name__
    return environment
