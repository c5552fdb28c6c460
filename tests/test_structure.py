"""The rules of docs/architecture.md."""

import ast
import graphlib
import re

import pytest
from command import ROOT

import trainprobe

SOURCE = ROOT / "src" / "trainprobe"
PAGE = (ROOT / "docs" / "architecture.md").read_text()
LEVEL = {name: level for level, name in enumerate(re.findall(r"^\| `(\w+)/` \|", PAGE, re.M))}
FOLDERS = sorted(path.parent.name for path in SOURCE.glob("*/__init__.py"))
MODULES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}
# The compiler is only preloaded, and torch documents its dispatch modes under this path.
PRIVATE = re.compile(r"\btorch(\.[a-z]\w*)*\._(?!_|dynamo\"|python_dispatch)")
HOOKS = re.compile(
    r"Module(\.|, .)__call__|autograd(\.backward =|, .backward)|register_optimizer_step"
)


def imported(module):
    """Our modules that it imports anywhere, in a function too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom) and node.module in MODULES:
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def files_with(pattern, outside):
    paths = (path for name, path in MODULES.items() if not name.startswith(outside))
    return [path.name for path in paths if re.search(pattern, path.read_text())]


@pytest.mark.parametrize("folder", FOLDERS)
def test_imports_run_one_way(folder):
    own = (name for name in MODULES if name.split(".")[1:2] == [folder])
    others = {part for name in own for other in imported(name) for part in other.split(".")[1:2]}
    assert {other for other in others & set(FOLDERS) if LEVEL[other] < LEVEL[folder]} == set()


def test_no_modules_import_each_other():
    graph = {name: set(imported(name)) - {name, "trainprobe"} for name in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_no_import_of_ours_is_hidden_in_a_string():
    assert files_with(r"import_module\(.trainprobe", outside="trainprobe.gpu.operators") == []


def test_private_torch_stays_in_the_virtual_gpu():
    assert files_with(PRIVATE, outside="trainprobe.gpu") == []


def test_hooks_have_one_owner():
    assert files_with(HOOKS, outside="trainprobe.worker.hooks") == []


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
