"""Runs the real `trainprobe` command, as a user would."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
EXAMPLES = ROOT / "examples"

TRAIN = """\
import torch
BATCH = 4096
model = torch.nn.Linear(1024, 1024).cuda()
optimizer = torch.optim.Adam(model.parameters())
for _ in range(3):
    model(torch.randn(BATCH, 1024, device="cuda")).relu().sum().backward()
    optimizer.step()
print("trained")
"""


@dataclass
class Run:
    status: int
    stdout: str
    stderr: str
    json: dict | None

    @property
    def text(self):
        """Both streams, without the terminal's line breaks."""
        return " ".join((self.stdout + self.stderr).split())


def trainprobe(command, *words, cwd=ROOT, env=None, timeout=600):
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        argv = [sys.executable, "-m", "trainprobe", command, "--json", result, *words]
        done = subprocess.run(
            [str(word) for word in argv],
            cwd=cwd,
            env=os.environ | (env or {}),
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        saved = json.loads(result.read_text()) if result.exists() else None
    return Run(done.returncode, done.stdout, done.stderr, saved)
