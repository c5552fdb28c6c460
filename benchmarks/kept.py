"""Keeps what a benchmark's runs recorded, so that a new time model can cost it without them."""

import pickle
import re
from dataclasses import replace
from pathlib import Path

from trainprobe.commands.speed.predicted import with_predicted_step
from trainprobe.commands.verdict.assess import assess
from trainprobe.records.results import Fit
from trainprobe.records.trial import Trial
from trainprobe.runner.runner import Runner

HELP = "a folder for the recorded runs; those that it already holds are only costed again"


def fit_of(runner: Runner, trial: Trial, name: str, folder: Path | None) -> Fit:
    path = folder and folder / re.sub(r"[^\w.]+", "-", name)
    if path and path.exists():
        return with_predicted_step(*pickle.loads(path.read_bytes()), trial.gpu)
    found = assess(runner, replace(trial, explain_oom=False))
    if path and found.fit.verdict != "unknown":
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps((found.fit, replace(found.activity, allocations=[]))))
    return found.fit
