import ast

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainprobe.errors import UsageError
from trainprobe.worker.launch.settings import apply_settings, check_settings


def run(source, **changes):
    namespace = {"__name__": "__main__"}
    exec(compile(apply_settings(ast.parse(source), changes), "train.py", "exec"), namespace)
    return namespace


@pytest.mark.parametrize(
    ("source", "text", "expected"),
    [
        ("B = 8; out = B", "16", 16),
        ("B: int = 8; out = B", "16", 16),
        ("B = 1 / 0; out = B", "1e-3", 0.001),
        ("A, B = 1, 8; out = A, B", "16", (1, 16)),
        ("A, B = range(2); out = A, B", "16", (0, 16)),
        ("*A, B = 1, 2, 8; out = A, B", "16", ([1, 2], 16)),
        ("A = B = 8; out = A, B", "16", (8, 16)),
        ("B = 8; B = B * 2; out = B", "16", 32),
        ("B = 8\nif True:\n    B = 4\nout = B", "16", 16),
        ("if __name__ == '__main__':\n    B = 8\n    out = B", "16", 16),
        ("B = 8\ndef f():\n    B = 2\n    return B\nout = f()", "16", 2),
        ("B = '0'; out = B", "1", "1"),
        ("B = 'a'; out = B", "'quoted'", "quoted"),
        ("B = None; out = B", "bert-base", "bert-base"),
        ("B = None; out = B", "", ""),
        ("B = True; out = B", "false", False),
        ("B = (1, 1); out = B", "224,224", (224, 224)),
    ],
)
def test_replaces_the_assignment(source, text, expected):
    assert run(source, B=text)["out"] == expected


@settings(derandomize=True, deadline=None, database=None)
@given(st.recursive(st.none() | st.booleans() | st.integers() | st.text(), st.lists, max_leaves=4))
def test_any_literal_arrives_unchanged(value):
    assert run("B = None", B=repr(value))["B"] == value


def test_an_unknown_name_lists_the_known_ones():
    tree = ast.parse("model = 1\nBATCH = 8\ndef f():\n    batch = 2")
    with pytest.raises(UsageError, match=r"Did you mean BATCH\? It assigns: BATCH, model\."):
        check_settings(["batch"], [tree], "train.py")


IMPORTS = "import dataclasses, types\n"


@pytest.mark.parametrize(
    ("source", "name", "expected"),
    [
        ("class C:\n    b = 8\n    twice = b * 2\nout = C.twice", "C.b", 32),
        ("class C:\n    b: int = 8\nC.b = 4\nC.b = C.b + 1\nout = C.b", "C.b", 17),
        ("class C:\n    class train:\n        b = 8\nout = C.train.b", "C.train.b", 16),
        ("class A:\n    b = 8\nclass C(A): pass\nout = A.b, C.b", "C.b", (8, 16)),
        ("c = {'train': {'rows': 8}}; out = c", "c.train.rows", {"train": {"rows": 16}}),
        ("c = {}; c['b'] = 8; out = c", "c.b", {"b": 16}),
        ("c = dict(b='8'); out = c", "c.b", {"b": "16"}),
        ("c = types.SimpleNamespace(t={'b': 8}); out = c.t", "c.t.b", {"b": 16}),
        ("c = dict([('b', 8)]); out = c", "c.b", {"b": 16}),
        (
            "@dataclasses.dataclass(frozen=True)\nclass C:\n b: int = 8\nc = C(); out = c.b",
            "c.b",
            16,
        ),
        ("class C:\n    def __init__(self): self.b = 8\nc = C(); out = c.b", "c.b", 16),
    ],
)
def test_replaces_a_member(source, name, expected):
    check_settings([name], [ast.parse(IMPORTS + source)], "train.py")
    assert run(IMPORTS + source, **{name: "16"})["out"] == expected


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("class CFG:\n    batch_size = 8", "CFG.batchsize", "Did you mean batch_size"),
        ("class CFG:\n    b = 8", "cfg.b", "train.py has no cfg"),
        ("c = {'t': {'rows': 8}}", "c.t.b", r"c\.t has no b\. It has: rows"),
        ("class C:\n    b = 8\nc = C()", "c.x", "c has no x"),
        ("c = 8", "c.b", "c has no b"),
    ],
)
def test_a_missing_member_is_found_without_a_run(source, name, message):
    with pytest.raises(UsageError, match=message):
        check_settings([name], [ast.parse(source)], "train.py")


def test_a_member_that_only_the_run_can_miss():
    with pytest.raises(UsageError, match="c has no x"):
        run("c = dict([('b', 8)])", **{"c.x": "1"})
