"""Fits the time model's constants to published measurements, and rewrites constants.toml.

    python benchmarks/time_fit.py

Each term of a kernel's time is a product of constants, so the fit is Gauss-Newton on logarithms,
with a loss that tolerates outliers and a pull toward time_priors.py.
"""

import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
from recent_rows import traced_runs
from scipy import sparse
from time_priors import priors
from time_rows import (
    SEED,
    Trace,
    chosen_rows,
    family,
    load_trace,
    read_table,
    trace_missing,
    trace_path,
)

from trainprobe.gpu.catalogue.cards import find_gpu
from trainprobe.gpu.timing import rates
from trainprobe.gpu.timing.costs import host_work
from trainprobe.gpu.timing.kernels import Setting
from trainprobe.gpu.timing.work import kernels_of
from trainprobe.records.activity import Operator, TensorSpec
from trainprobe.records.gpu import Gpu
from trainprobe.records.world import COLLECTIVE

PRIORS = priors()
NAMES = list(PRIORS)
COLUMN = {name: i for i, name in enumerate(NAMES)}
HOST = [name for name in NAMES if name.startswith("host.")]
# So that no source decides alone, the rows of the large ones count for less.
WEIGHTS = {"timm train": 0.5, "timm infer": 0.15, "operator": 0.05}
OVERLAPPED = ("trainprobe::upload", "trainprobe::download", COLLECTIVE)  # the fit leaves them out
NOISE = 0.1  # in the logarithm of a time; beyond it, errors count linearly
COVERAGE = 0.965  # of the fitted rows, so that the range still holds 90% of others
OPERATORS_SAMPLED = 250  # for each table and card
TIMER_SECONDS = 25e-6  # in every row of op_time/, of which only the much longer ones are used
HOST_SHARPNESS = 8  # the fit takes a smooth maximum of host and device in place of the timeline


@dataclass
class Case:
    name: str
    group: str
    family: str
    gpu: Gpu
    backend: dict[str, bool]
    seconds: float
    trace: Trace
    trains: bool = False
    ranks: int = 1
    is_compiled: bool = False


def model_cases() -> tuple[list[Case], list[str]]:
    """The rows that could be rebuilt, and for each of the others the reason."""
    rows = chosen_rows()
    trace_missing(rows)
    cases, left = [], []
    for row in rows:
        if isinstance(trace := load_trace(trace_path(row)), str):
            left.append(f"{row['case_id']}: {trace}")
            continue
        backend = {
            "matmul_tf32": "tf32_where" in row["precision"],
            "cudnn_tf32": row["precision"] != "fp32_no_tf32",
            "cudnn_benchmark": row["cudnn_benchmark"] == "True",
        }
        group = f"timm {row['mode']}" if row["source"] == "timm" else row["source"]
        facts = family(row["model"]), find_gpu(row["gpu"]), backend, float(row["value"]) / 1e3
        cases.append(Case(row["case_id"], group, *facts, trace, row["mode"] == "train"))
    for run, trace in traced_runs():
        if isinstance(trace, str):
            left.append(f"{run.name}: {trace}")
            continue
        backend = {"cudnn_benchmark": False} | run.backend
        facts = family(run.family), find_gpu(run.gpu), backend, run.seconds, trace
        trains = run.row["metric"] != "forward_time"
        cases.append(Case(run.name, run.owner, *facts, trains, run.ranks, run.is_compiled))
    return cases, left


def operator_cases() -> list[Case]:
    groups = defaultdict(list)
    for table in ("gemm", "conv2d", "vector"):
        for row in read_table(f"op_time/{table}.csv.gz"):
            if row["dtype"] == "fp32_no_tf32" and float(row["ms"]) > 0.3:
                groups[table, row["gpu"]].append(row)
    rng, backend, cases = random.Random(SEED), {"cudnn_tf32": False, "cudnn_benchmark": True}, []
    for (_, gpu), rows in groups.items():
        for row in rng.sample(rows, min(OPERATORS_SAMPLED, len(rows))):
            seconds, trace = float(row["ms"]) / 1e3 - TIMER_SECONDS, Trace([_operator(row)], [0])
            cases.append(Case(row["op"], "operator", "", find_gpu(gpu), backend, seconds, trace))
    return cases


def _operator(row: dict[str, str]) -> Operator:
    def tensor(*sizes: str) -> TensorSpec:
        shape = tuple(int(row.get(size, size)) for size in sizes)
        stride = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
        return TensorSpec(shape, stride, "float32", 4)

    if row["op"] in ("bmm", "linear"):
        operands = {"self": tensor("batch", "m", "k"), "mat2": tensor("batch", "k", "n")}
        return Operator("aten::bmm", operands, (tensor("batch", "m", "n"),), ())
    if row["op"] == "conv":
        x, y = (tensor("batch", side, "input_hw", "input_hw") for side in ("c_in", "c_out"))
        options = {"stride": [1], "dilation": [1], "groups": 1, "transposed": False, "bias": None}
        options |= {"input": x, "weight": tensor("c_out", "c_in", "3", "3")}
        return Operator("aten::convolution", options, (y,), ())
    x = tensor("rows", "cols")
    name, arguments = {
        "softmax": ("_softmax", {"self": x, "dim": -1}),
        "ln": ("native_layer_norm", {"input": x, "normalized_shape": x.shape[1:]}),
    }.get(row["op"], (row["op"], {"self": x}))
    if name in ("add", "mul", "div", "pow"):  # with a "u", the other operand is a number
        arguments["other"] = x
    return Operator(f"aten::{name}", arguments, (x,), ())


class Problem:
    """All kernels of all cases, as arrays."""

    def __init__(self, cases: list[Case]) -> None:
        classes: dict[tuple, int] = {}  # kernels of a class share their constants
        entries, self.host = [], np.zeros((len(cases), len(HOST)))
        self.launches = np.zeros(len(cases))
        for row, case in enumerate(cases):
            setting, tuned = Setting(case.gpu, case.backend), case.backend["cudnn_benchmark"]
            work: Counter[str] = Counter()
            for index, times in Counter(case.trace.sequence).items():
                call = case.trace.operators[index]
                if call.name in OVERLAPPED:
                    continue
                kernels = kernels_of(call, setting)
                for name, amount in host_work(call, kernels, case.gpu).items():
                    work[name] += times * amount
                for kernel in kernels:
                    key = kernel.kind, kernel.unit, case.gpu.name, tuned
                    terms = [times * term for term in rates.peak_seconds(kernel, case.gpu)]
                    entries.append((row, classes.setdefault(key, len(classes)), *terms))
                    work["launches"] += times * kernel.launches
            self.host[row], self.launches[row] = [work[name] for name in HOST], work["launches"]
        table = np.array(entries)
        self.rows, self.classes = table[:, :2].T.astype(int)
        self.terms = table[:, 2:].T + 1e-18
        self.powers = self._powers(list(classes))
        self.measured = np.log([case.seconds for case in cases])
        self.weights = np.array([WEIGHTS.get(case.group, 1.0) for case in cases])
        self.groups = np.array([case.group for case in cases])

    @staticmethod
    def _powers(classes: list[tuple]) -> list[sparse.csr_array]:
        powers = np.zeros((3, len(classes), len(NAMES)))
        for place, (kind, unit, gpu, tuned) in enumerate(classes):
            for term, found in enumerate(rates.powers(kind, unit, find_gpu(gpu), tuned)):
                for name, power in found.items():
                    powers[term, place, COLUMN[name]] = power
        return [sparse.csr_array(term) for term in powers]

    def evaluate(self, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each case's error in logarithm, and its derivatives by the constants' logarithms."""
        count = len(self.measured)
        terms = self.terms * [np.exp(powers @ logs)[self.classes] for powers in self.powers]
        arithmetic, memory = terms[0] + terms[1], terms[2]
        seconds = rates.overlap(arithmetic, memory)
        share = (memory / seconds) ** rates.SHARPNESS
        slopes = [*(terms[:2] * (seconds * (1 - share) / arithmetic)), seconds * share]
        shape = count, self.powers[0].shape[0]
        by_device = sum(
            sparse.csr_array((slope, (self.rows, self.classes)), shape) @ powers
            for slope, powers in zip(slopes, self.powers, strict=True)
        ).toarray()
        starts = self.launches * np.exp(logs[COLUMN["device.start"]])
        by_device[:, COLUMN["device.start"]] = starts
        device = np.bincount(self.rows, seconds, count) + starts
        columns = [COLUMN[name] for name in HOST]
        by_host = self.host * np.exp(logs[columns])
        host = by_host.sum(1)
        total = (device**HOST_SHARPNESS + host**HOST_SHARPNESS) ** (1 / HOST_SHARPNESS)
        part = (device / total) ** HOST_SHARPNESS
        jacobian = by_device * (part / device)[:, None]
        jacobian[:, columns] = by_host * ((1 - part) / host)[:, None]
        return np.log(total) - self.measured, jacobian

    def fit(self, used: np.ndarray, rounds: int = 8) -> dict[str, float]:
        """The constants, from the cases that are `used` alone."""
        start = np.log([value for value, _ in PRIORS.values()])
        pull = np.array([(NOISE / deviation) ** 2 for _, deviation in PRIORS.values()])
        logs = start.copy()
        for _ in range(rounds):
            errors, jacobian = self.evaluate(logs)
            weights = used * self.weights / np.hypot(0.5, errors / NOISE)
            weighted = jacobian.T * weights
            slope = weighted @ errors + pull * (logs - start)
            logs -= np.clip(np.linalg.solve(weighted @ jacobian + np.diag(pull), slope), -0.5, 0.5)
        whole = used & (self.groups != "operator")
        missed = np.abs(self.evaluate(logs)[0][whole])
        spread = np.quantile(missed, COVERAGE, weights=self.weights[whole], method="inverted_cdf")
        return dict(zip(NAMES, np.exp(logs).tolist(), strict=True)) | {
            "range.device": math.exp(spread)
        }


def as_toml(constants: dict[str, float]) -> str:
    """One line for each architecture, and for each kind of kernel."""
    lines = defaultdict(list)
    for name, value in constants.items():
        owner, _, key = name.rpartition(".")
        lines[owner].append(f"{key} = {value:.3g}")
    text = [
        "# Written by benchmarks/time_fit.py. docs/time.md explains the model.",
        "# device.start and host.* are seconds, a kind's `elements` is instructions for each one,",
        "# and the rest say how many times slower than the datasheet something is.",
    ]
    for owner, values in lines.items():
        single = owner in ("device", "host", "range")
        text += (
            [f"{owner}.{v}" for v in values] if single else [f"{owner} = {{ {', '.join(values)} }}"]
        )
    return "\n".join(text) + "\n"


def main() -> None:
    cases = model_cases()[0] + operator_cases()
    rates.CONSTANTS_FILE.write_text(as_toml(Problem(cases).fit(np.ones(len(cases), bool))))
    print(f"Fitted {len(NAMES)} constants to {len(cases):,} rows, into {rates.CONSTANTS_FILE}")


if __name__ == "__main__":
    main()
