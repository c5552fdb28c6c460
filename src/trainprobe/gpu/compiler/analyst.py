"""Asks the process that runs Inductor, and keeps its answers for the command's other trials."""

import contextlib
import hashlib
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from trainprobe.gpu.compiler import rescaling
from trainprobe.gpu.compiler.programs import Compiled, Settings
from trainprobe.gpu.compiler.traces import Trace, pickled, read_by
from trainprobe.gpu.device.card import card
from trainprobe.records.trial import SHARED_FOLDER

Answer = Compiled | str  # a text says why there is none

_FLOAT = re.compile(r"\d+\.\d+(e[-+]\d+)?|\de[-+]\d+")
_MOST_SHAPES = 8  # for one graph, which is Dynamo's limit too
_MOST_GRAPHS = 64  # in one trial
_PACKAGES = str(Path(__file__).parents[3])
# The program's folder and surroundings must not decide what this process imports.
_START = (
    "import gc, sys; gc.disable(); "  # a third of the time would go into collecting
    f"sys.path[0] = {_PACKAGES!r}; import {__package__}.inductor.server as s; s.serve()"
)


def fingerprint(*parts: Any) -> str:
    """Only settings keep their floats. A trace's are rates, which change and decide nothing."""
    texts = (repr(p) if isinstance(p, Settings) else _FLOAT.sub("", repr(p)) for p in parts)
    return hashlib.sha256(" ".join(texts).encode()).hexdigest()[:32]


def outline(trace: Trace) -> str:
    """What stays the same when only sizes change."""
    inputs = [(len(i.form.shape), i.form.dtype, *i[1:]) for i in trace.inputs]
    calls = [
        (c.operator, read_by([c]), [(len(f.shape), f.dtype) for f in c.results], *c[4:])
        for c in trace.calls
    ]
    return fingerprint(inputs, calls, trace.outputs)


class Analyst:
    def __init__(self) -> None:
        self._process: Any = None
        self._serves: tuple[int, str] | None = None  # this process, and its card
        self._known: dict[str, list[tuple[Trace, Answer]]] = {}
        self._asked = 0

    def ask(self, trace: Trace, settings: Settings) -> Answer:
        family = fingerprint(outline(trace), settings, card.gpu.title)
        if family not in self._known:
            self._known[family] = [pickle.loads(path.read_bytes()) for path in _stored(family)]
        known = self._known[family]
        for earlier, answer in known:
            if isinstance(answer, str) or fingerprint(earlier) == fingerprint(trace):
                return answer
        for earlier, answer in reversed(known):
            assert isinstance(answer, Compiled)
            if found := rescaling.rescaled(answer, earlier, trace):
                return found
        if len(known) >= _MOST_SHAPES or self._asked >= _MOST_GRAPHS:
            return "it needs too many different graphs"
        self._asked += 1
        known.append((trace, self._send(trace, settings)))
        _store(family, known[-1])
        return known[-1][1]

    def expect_questions(self) -> None:
        """Its imports take seconds, which can pass while the program builds its model."""
        if self._serves is None and not _stored("*"):
            with contextlib.suppress(OSError):  # the first question will meet it again
                self._start()

    def _send(self, trace: Trace, settings: Settings) -> Answer:
        try:
            if self._serves != (os.getpid(), card.gpu.title):
                self._start()
            self._process.stdin.write(pickled((trace, settings)))
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.PickleError, TypeError) as error:
            self._serves = None
            return f"the process that runs Inductor gave no answer ({type(error).__name__})"

    def _start(self) -> None:
        pipe, quiet = subprocess.PIPE, None if os.environ.get("TORCH_LOGS") else subprocess.DEVNULL
        command = [sys.executable, "-c", _START]
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=quiet)
        self._process.stdin.write(pickle.dumps(card.gpu))
        self._process.stdin.flush()
        self._serves = os.getpid(), card.gpu.title


def _stored(family: str) -> list[Path]:
    folder = os.environ.get(SHARED_FOLDER)
    return sorted(Path(folder).glob(f"{family}-*.graph"), key=os.path.getmtime) if folder else []


def _store(family: str, entry: tuple[Trace, Answer]) -> None:
    if (folder := os.environ.get(SHARED_FOLDER)) and not isinstance(entry[1], str):
        draft = Path(folder, f"{family}-{fingerprint(entry[0])}.{os.getpid()}")
        draft.write_bytes(pickled(entry))
        draft.replace(draft.with_suffix(".graph"))  # ranks may read and write at once


analyst = Analyst()
