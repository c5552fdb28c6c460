"""What a verdict on a 70-billion-parameter model under FSDP2 costs, on 64 and on 512 H100s."""

import resource
import time
from pathlib import Path

from trainprobe.commands.options.setup import Where, make_target
from trainprobe.commands.verdict.assess import assess
from trainprobe.runner.runner import Runner
from trainprobe.units import format_size

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "fsdp2.py"


def cpu_seconds() -> float:
    users = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in users)


def main() -> None:
    print("Targets: 4 GiB of host memory and 120 s, and no more for 512 ranks than for 64.")
    for nodes in (8, 64):
        [trial] = Where("h100", nproc=8, nodes=nodes).trials(make_target(EXAMPLE, "--size 70b"))
        wall, cpu = time.perf_counter(), cpu_seconds()
        with Runner() as runner:  # a new one, so that imports are counted
            found = assess(runner, trial)
        wall, cpu, fit = time.perf_counter() - wall, cpu_seconds() - cpu, found.fit
        print(
            f"{fit.world_size} ranks: {fit.verdict}, {format_size(fit.peak_device_bytes or 0)} a "
            f"card after {fit.updates} updates; {format_size(found.record.host_peak_bytes)} of "
            f"host memory, {wall:.0f} s, {cpu:.0f} CPU seconds {fit.reason}"
        )


if __name__ == "__main__":
    main()
