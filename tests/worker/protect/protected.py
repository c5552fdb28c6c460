"""Run code under a chosen protection, in a project folder made for the test."""

import os
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from trainprobe.worker.protect import guard

STRANGER = 54321  # A user without privileges, when the tests run as root.
IS_ROOT = hasattr(os, "geteuid") and os.geteuid() == 0
ORIGINALS = {"best.pt": "trained", "log.txt": "one\n", "runs/a/1.txt": "1", "runs/b.txt": "b"}

_PROGRAM = """\
import ctypes, glob, io, os, pathlib, shutil, subprocess, sys, tempfile
from pathlib import Path
from trainprobe.errors import UsageError
from trainprobe.worker.protect import guard
{before}
if {stranger}:
    os.setgroups([]); os.setgid({user}); os.setuid({user})
    ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)  # Dumpable again, as after a login.
try:
    print(guard.activate(Path({scratch!r}), keep=[Path({kept!r})], mounts={mounts!r}), flush=True)
except UsageError:
    sys.exit(77)
{code}
"""


@dataclass
class Project:
    base: Path
    layers: str
    stranger: bool = False

    @classmethod
    def make(cls, layers, stranger=False):
        if stranger and not IS_ROOT:
            pytest.skip("only root can become another user; the other cases run without privileges")
        project = cls(Path(tempfile.mkdtemp(prefix="protect.")).resolve(), layers, stranger)
        for name in ("home", "scratch", "kept"):
            (project.base / name).mkdir()
        for name, text in ORIGINALS.items():
            (project.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (project.folder / name).write_text(text)
        for path in [project.base, *project.base.rglob("*")] if stranger else []:
            os.chown(path, STRANGER, STRANGER)
        return project

    @property
    def folder(self):
        return self.base / "my, project: 1"

    def run(self, code, before="", mounts=None, **variables):
        """Returns the name of the protection, then each printed line."""
        program = _PROGRAM.format(
            before=textwrap.dedent(before),
            code=textwrap.dedent(code),
            stranger=self.stranger,
            user=STRANGER,
            mounts=mounts,
            scratch=str(self.base / "scratch"),
            kept=str(self.base / "kept"),
        )
        env = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "XDG_", "TORCH_H"))}
        env |= {"HOME": str(self.base / "home"), "TRAINPROBE_PROTECTION": self.layers, **variables}
        command = [sys.executable, "-c", program]
        done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)
        if done.returncode == 77:
            pytest.skip(f"this system does not allow {self.layers}")
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    def assert_untouched(self):
        paths = {path.relative_to(self.folder).as_posix(): path for path in self.folder.rglob("*")}
        assert set(paths) == {*ORIGINALS, "runs", "runs/a"}
        assert {name: paths[name].read_text() for name in ORIGINALS} == ORIGINALS

    def redirected(self):
        paths = guard.redirected(self.base / "scratch")
        return [Path(os.path.relpath(path, self.folder)).as_posix() for path in paths]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        guard.remove(self.base)
        assert not self.base.exists()
