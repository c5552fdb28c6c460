"""The table of operators' rules."""

import subprocess
import sys

import pytest

from trainprobe.errors import Bug
from trainprobe.gpu.operators.registry import register, rules_for


def test_a_second_rule_is_refused():
    with pytest.raises(Bug, match="aten::mm already has a rule for time"):
        register("aten::mm", time=None)


def test_an_unknown_field_is_refused():
    with pytest.raises(TypeError, match="shapes"):
        register("unknown::field", shapes=None)


def test_each_field_comes_from_the_closest_name():
    register("closest::a", guess_scale=3.0)
    register("closest::a*", guess_scale=2.0, waits=True)
    register("closest::*", guess_scale=0.5, heavy=True)
    found = [rules_for(f"closest::{name}") for name in ("a", "ab", "b")]
    expected = [(3.0, True, True), (2.0, True, True), (0.5, False, True)]
    assert [(rules.guess_scale, rules.waits, rules.heavy) for rules in found] == expected


def test_a_new_library_is_found_without_torch(tmp_path):
    (tmp_path / "added.py").write_text(
        "from trainprobe.gpu.operators.registry import register\n"
        "register('added::layer', heavy=True)\n"
    )
    code = f"""
import sys
from trainprobe.gpu import libraries
libraries.__path__.append({str(tmp_path)!r})
from trainprobe.gpu.operators.registry import rules_for
assert rules_for("added::layer").heavy and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
