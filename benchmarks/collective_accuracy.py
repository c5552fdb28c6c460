"""Predicted all-reduce rates against the published ones. See docs/multi-gpu.md.

python benchmarks/collective_accuracy.py
"""

from measure import report
from time_rows import read_table

from trainprobe.gpu.catalogue.cards import find_gpu
from trainprobe.gpu.timing.collectives import collective_seconds
from trainprobe.records.activity import Operator
from trainprobe.records.world import COLLECTIVE

TARGET, FROM_BYTES = 0.15, 16 << 20


def error(row: dict[str, str]) -> float:
    nbytes, ranks = int(row["seq_or_size"].split()[0]), int(row["n_gpus"])
    facts = {"kind": "all_reduce", "bytes": nbytes, "ranks": ranks, "nodes": 1}
    seconds = collective_seconds(Operator(COLLECTIVE, facts, (), ()), find_gpu(row["gpu"]))
    return 2 * (ranks - 1) / ranks * nbytes / seconds / (float(row["value"]) * 1e9) - 1


def main() -> None:
    rows = [row for row in read_table("recent.csv") if row["metric"] == "bus_bandwidth"]
    for gpu in dict.fromkeys(row["gpu"] for row in rows):
        errors = {int(r["seq_or_size"].split()[0]): error(r) for r in rows if r["gpu"] == gpu}
        large = [found for size, found in errors.items() if size >= FROM_BYTES]
        figure = f"{min(large):+.1%} to {max(large):+.1%}"
        report(f"{gpu}, from 16 MiB", figure, f"{TARGET:.0%}", max(map(abs, large)) <= TARGET)
        print("  smaller:", *(f"{e:+.0%}" for size, e in errors.items() if size < FROM_BYTES))


if __name__ == "__main__":
    main()
