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
