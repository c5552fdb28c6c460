"""The HTML page in a real browser, and the user's text in every format."""

import json
import os
import re
import shutil
import subprocess
from html import unescape
from html.parser import HTMLParser
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import trainprobe

SAMPLES = Path(__file__).parent / "samples"
COMMANDS = ["fit", "batch", "plan", "check", "bench", "report"]
AWKWARD = '</pre></svg><img src=x>"[red]*a*|`'
FIXED = {
    "command",
    "basis",
    "verdict",
    "peak_phase",
    "step_bound",
    "limited_by",
    "status",
    "step",
    "standing",
    "method",
    "unit",
}
BROWSER = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)


def renamed(value, key=""):
    if isinstance(value, dict):
        return {name: renamed(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [renamed(item, key) for item in value]
    return f"{AWKWARD}\x1b[2J" if isinstance(value, str) and key not in FIXED else value


def tags(page):
    found = set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.update([tag, *dict(attributes)])
    parser.feed(page)
    return found


@pytest.mark.parametrize("command", COMMANDS)
def test_the_users_text_stays_text(command, tmp_path):
    data = renamed(json.loads((SAMPLES / f"{command}-v1.json").read_text()))
    (tmp_path / "result.json").write_text(json.dumps(data))
    result = trainprobe.report(tmp_path / "result.json")
    rendered = MarkdownIt().enable("table").render(result.to_markdown())
    for page in (result.to_html(), result._repr_html_(), rendered):
        assert not tags(page) & {"img", "src", "script", "href", "link", "em"}
        assert AWKWARD in unescape(page) and "\x1b" not in page
    assert "[red]*a*" in str(result) and "\x1b" not in str(result)


# The pages allow no script, so this one frames them and measures from outside.
FRAME = """<body><pre id="found"></pre>{frames}<script>onload = () => {{
  found.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(frame => {{
    const page = frame.contentDocument, report = page.querySelector(".trainprobe");
    const drawn = [...page.querySelectorAll("polygon, circle, rect")];
    return {{
      width: page.documentElement.scrollWidth,
      marks: drawn.filter(mark => mark.getBoundingClientRect().width > 1).length,
      colours: [getComputedStyle(report).color, getComputedStyle(report).backgroundColor],
      text: report.innerText,
    }};
  }}));
}}</script>"""


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
@pytest.mark.parametrize("dark", [False, True])
def test_on_a_phone_in_light_and_dark(tmp_path, dark):
    for command in COMMANDS:
        page = trainprobe.report(SAMPLES / f"{command}-v1.json").to_html()
        (tmp_path / f"{command}.html").write_text(page, encoding="utf-8")
    frames = "".join(
        f'<iframe width="360" height="9000" src="{c}.html"></iframe>' for c in COMMANDS
    )
    (tmp_path / "frame.html").write_text(FRAME.format(frames=frames))
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    flags += " --force-dark-mode --blink-settings=preferredColorScheme=0" * dark
    command = [BROWSER, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.check_output(
        [*command, (tmp_path / "frame.html").as_uri()], text=True, timeout=120
    )
    found = json.loads(unescape(re.search(r'<pre id="found">(.*?)</pre>', dom, re.S)[1]))
    pages = dict(zip(COMMANDS, found, strict=True))
    for page in pages.values():
        ink, paper = (sum(map(int, re.findall(r"\d+", colour))) for colour in page["colours"])
        assert (ink - paper if dark else paper - ink) > 500
        assert page["width"] <= 360
    assert all(
        pages[name]["marks"] >= least for name, least in [("fit", 20), ("batch", 10), ("bench", 2)]
    )
    assert "OOM on t4" in pages["fit"]["text"] and "capacity: 14.56 GiB" in pages["fit"]["text"]
    assert "over" in pages["plan"]["text"] and "resume" in pages["check"]["text"]
