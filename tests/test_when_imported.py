import importlib
import importlib.util
import sys

from trainprobe.when_imported import when_imported


def test_a_patch_runs_once_after_the_import(tmp_path, monkeypatch):
    (tmp_path / "late_library.py").write_text("VALUE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    when_imported("late_library", lambda module: seen.append(module.VALUE))
    assert importlib.util.find_spec("late_library") and seen == []
    module = importlib.reload(importlib.import_module("late_library"))
    assert seen == [1]
    when_imported("late_library", seen.append)
    assert seen == [1, module]
    del sys.modules["late_library"]
