"""The memory of simulated torch.compile against published runs. See docs/compile.md.

    python benchmarks/compile_accuracy.py [PATTERN]

time_accuracy.py scores their step times.
"""

import re
import sys
from statistics import mean

from measure import report
from recent_rows import recent_runs

from trainprobe.commands.verdict.assess import assess
from trainprobe.runner.runner import Runner

TARGET = 0.05
UNITS = {"GB(1e9)": 1e9, "bytes": 1}


def main(pattern: str = "") -> None:
    runs = (run for run in recent_runs() if run.is_compiled and re.search(pattern, run.name))
    errors = []
    with Runner() as runner:
        for run in (run for run in runs if run.row["metric"] == "peak_allocated"):
            found = assess(runner, run.trial())
            print(run.name, found.fit.verdict, *found.activity.uncompiled, end=": ")
            if peak := found.fit.peak_allocated_bytes:
                errors.append(peak / float(run.row["value"]) / UNITS[run.row["unit"]] - 1)
            print(f"{errors[-1]:+.1%}" if peak else found.fit.reason, flush=True)
    error = mean(map(abs, errors))
    report(f"peak allocated, {len(errors)} rows", f"{error:.1%}", f"{TARGET:.0%}", error <= TARGET)


if __name__ == "__main__":
    main(*sys.argv[1:])
