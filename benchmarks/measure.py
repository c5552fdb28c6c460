"""What the benchmarks share: timing a whole process, and printing a figure beside its target."""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parent / "examples"


def process(*words: object) -> tuple[float, int, str]:
    """Seconds, the peak resident bytes of the largest process in its tree, and standard output."""
    began = time.perf_counter()
    child = psutil.Popen([sys.executable, *map(str, words)], stdout=subprocess.PIPE, text=True)
    peak = 0
    while True:
        try:
            output = child.communicate(timeout=0.05)[0]
            return time.perf_counter() - began, peak, output
        except subprocess.TimeoutExpired:
            peak = max(peak, _largest(child))


def fit(*words: object) -> tuple[float, int, dict]:
    """`trainprobe fit` as a whole process. The third value is its first result."""
    seconds, peak, output = process("-m", "trainprobe", "fit", "--no-advice", "--json", "-", *words)
    return seconds, peak, json.loads(output)["results"][0]


def report(what: str, figure: str, target: str, met: bool) -> None:
    print(f"{what:<58} {figure:>22}   target {target:<14} {'met' if met else 'MISSED'}")


def _largest(root: psutil.Process) -> int:
    try:
        return max(each.memory_info().rss for each in [root, *root.children(recursive=True)])
    except psutil.Error:  # one of them has just ended
        return 0
