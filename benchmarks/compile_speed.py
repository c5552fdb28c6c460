"""What compiling adds to a whole verdict on GPT-2. Run it with each build of torch.

    python benchmarks/compile_speed.py [ROUNDS]

It counts the processor time of every process, so a busy machine gives much the same figure. With
a second core the wait is shorter, because Inductor is imported while the model is built.
"""

import json
import statistics
import sys
import threading
from importlib.metadata import version

import psutil
from measure import HERE, fit, report

TARGET = 15  # seconds
GPT2 = {"batch": 8, "length": 1024, "words": 50304}


def watch(used: dict[int, float], done: threading.Event) -> None:
    """Nobody waits for the process that runs Inductor, so the system's total would miss it."""
    while not done.wait(0.2):
        for child in psutil.Process().children(recursive=True):
            try:
                used[child.pid] = sum(child.cpu_times()[:2])
            except psutil.Error:  # it has just ended
                continue


def verdict_seconds(compiled: bool) -> float:
    used, done, case = {}, threading.Event(), json.dumps(GPT2 | {"compiled": compiled})
    threading.Thread(target=watch, args=(used, done), daemon=True).start()
    _, _, result = fit("--gpu", "a100-40gb", HERE / "recent_cases" / "gpt.py", case)
    done.set()
    assert result["verdict"] == "fits" and result["complete"], result
    return sum(used.values())


def main(rounds: str = "3") -> None:
    pairs = [(verdict_seconds(False), verdict_seconds(True)) for _ in range(int(rounds))]
    eager, compiled = map(statistics.median, zip(*pairs, strict=True))
    figure = f"{eager:.1f} s, {compiled:.1f} s: {compiled - eager:+.1f} s"
    what = f"GPT-2 eager and compiled, torch {version('torch')}"
    report(what, figure, f"under {TARGET} s", compiled - eager < TARGET)


if __name__ == "__main__":
    main(*sys.argv[1:])
