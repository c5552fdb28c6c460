import json
import subprocess
import sys
import textwrap

import pytest

LAUNCHER = """\
import sys
del sys.path[0]
import ast, json
from trainprobe.worker.launch.run import run_target
from trainprobe.runner.targets import parse_target

def mark(tree, filename):
    tree.body.insert(0, ast.parse("MARKED = True").body[0])
    return tree

words, settings, transform, path = json.loads(sys.argv[1])
outcome = run_target(parse_target(words, settings), transform=mark if transform else None)
with open(path, "w") as file:
    json.dump({**vars(outcome), "error": None}, file)
"""


class Project:
    """A folder of the user's files, to run under Python or under the launcher."""

    def __init__(self, folder):
        self.folder = folder / "project"
        self._outcome = folder / "outcome.json"

    def write(self, name, text=""):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")

    def notebook(self, name, *sources):
        cells = [{"cell_type": "markdown", "source": "# Title"}]
        cells += [{"cell_type": "code", "source": text.splitlines(True)} for text in sources]
        self.write(name, json.dumps({"cells": cells, "nbformat": 4}))

    def python(self, *words):
        command = [sys.executable, "-B", *words]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True, timeout=60)

    def launch(self, *words, settings=(), transform=False):
        """The standard output, and the outcome as a dictionary."""
        request = json.dumps([words, settings, transform, str(self._outcome)])
        command = [sys.executable, "-c", LAUNCHER, request]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done.stdout, json.loads(self._outcome.read_text())


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
