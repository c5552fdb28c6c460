"""The rules of docs/architecture.md."""

import ast
import re

import pytest
from command import ROOT

import trainprobe

SOURCE = ROOT / "src" / "trainprobe"
ROWS = re.findall(
    r"^\| (`\w+`(?:, `\w+`)*) \| [A-Z].* \|.*\|$",
    (ROOT / "docs" / "architecture.md").read_text(),
    re.M,
)
LEVEL = {name: level for level, row in enumerate(ROWS) for name in re.findall(r"\w+", row)}
FOLDERS = sorted(path.parent.name for path in SOURCE.glob("*/__init__.py"))
# The compiler is only preloaded, and torch documents its dispatch modes under this path.
PRIVATE = re.compile(r"\btorch(\.[a-z]\w*)*\._(?!_|dynamo\"|python_dispatch)")


def imported(folder):
    for path in (SOURCE / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("trainprobe."):
                yield node.module.split(".")[1]


@pytest.mark.parametrize("folder", FOLDERS)
def test_imports_run_one_way(folder):
    others = set(imported(folder)) & set(FOLDERS) - {folder}
    assert {other for other in others if LEVEL[other] <= LEVEL[folder]} == set()


def test_private_torch_stays_in_the_virtual_gpu():
    outside = (
        path for path in SOURCE.rglob("*.py") if "virtual" not in path.relative_to(SOURCE).parts
    )
    assert [path.name for path in outside if PRIVATE.search(path.read_text())] == []


def test_the_public_names_are_the_documented_ones():
    documented = re.findall(r"^\| \[?`(\w+)", (ROOT / "docs" / "python.md").read_text(), re.M)
    assert sorted([*documented, "__version__"]) == sorted(trainprobe.__all__)
    assert all(getattr(trainprobe, name) for name in documented)


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name}: {target}"
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in anchors, f"{page.name}: {target}#{anchor}"
