"""Any series of file operations gives the same answers in a shadow as on a real disk."""

import os
import random
import shutil

import pytest

from trainprobe.worker.protect.files import Files
from trainprobe.worker.protect.shadow import Shadow

NAMES = ["a", "b", "d", "e", "d/a", "d/e", "d/e/a", "e/a", "link", "link/a", "d/../a", "d/e/e"]
ACTIONS = ["write", "append", "read", "mkdir", "rmdir", "unlink", "symlink", "rename", "rename"]
ACTIONS += ["listdir", "scandir", "stat"]


def populate(folder):
    (folder / "d/e").mkdir(parents=True)
    for name in ("a", "d/a", "d/e/a"):
        (folder / name).write_text(name)
    (folder / "link").symlink_to("d")


def snapshot(folder):
    return {p: p.is_file() and p.read_text() for p in folder.rglob("*")}


def act(calls, opener, action, first, second, text):
    try:
        if action in ("write", "append", "read"):
            with opener(first, action[0]) as file:
                return file.read() if action == "read" else file.write(text)
        if action == "rename":
            return calls["rename"](first, second)
        if action == "symlink":
            return calls["symlink"](os.path.basename(second), first)
        if action == "listdir":
            return sorted(calls["listdir"](first))
        if action == "scandir":
            return sorted(entry.name for entry in calls["scandir"](first))
        if action == "stat":
            return calls["stat"](first).st_mode >> 12
        return calls[action](first)
    except OSError:
        return "error"


@pytest.mark.parametrize("seed", range(5))
def test_a_shadow_behaves_like_a_disk(tmp_path, seed):
    rng = random.Random(seed)
    disk, original, copies = (tmp_path / name for name in ("disk", "original", "copies"))
    populate(original)
    before = snapshot(original)
    for _ in range(40):
        populate(disk)
        files = Files(Shadow(str(copies)))
        history = []
        for step in range(40):
            action, names = rng.choice(ACTIONS), rng.choices(NAMES, k=2)
            history.append((action, *names))
            on_disk, shadowed = ([f"{top}/{name}" for name in names] for top in (disk, original))
            expected = act(vars(os), open, action, *on_disk, str(step))
            found = act(files.os_functions(), files.builtin_open, action, *shadowed, str(step))
            assert found == expected, history
        assert snapshot(original) == before
        shutil.rmtree(disk)
        shutil.rmtree(copies, ignore_errors=True)
