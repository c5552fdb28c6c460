"""How fast and how large is this device? The answer is a file that --gpu can simulate."""

import os
from pathlib import Path
from typing import Any

from trainprobe.commands.calibrate.description import CalibrateResult
from trainprobe.commands.options.entry import SHARED, Caller, entry
from trainprobe.commands.options.setup import Where
from trainprobe.commands.verdict.assess import about
from trainprobe.errors import UsageError
from trainprobe.gpu.catalogue.cards import find_gpu
from trainprobe.gpu.catalogue.local import local_accelerator
from trainprobe.gpu.catalogue.measurements import as_toml
from trainprobe.gpu.timing.kernels import Setting
from trainprobe.gpu.timing.probes import probe_operator
from trainprobe.gpu.timing.work import kernels_of
from trainprobe.records.calibration import Calibrate, DeviceFindings, Rate
from trainprobe.records.gpu import Gpu, OperatorTime
from trainprobe.records.trial import Target, Trial
from trainprobe.runner.runner import Runner

_TARGET = Target("job", "calibrate")
_MIB = 1 << 20


@entry(without=SHARED.keys() - {"device", "verbose"})  # it runs no target
def calibrate(
    caller: Caller,
    where: Where,
    output: str | os.PathLike[str] = "gpu.toml",
    *,
    force: bool = False,
    quick: bool = False,
) -> CalibrateResult:
    """Measure a real device into the file `output`, which `gpu=` then takes in place of a name."""
    path, trial = destination(output, force), calibration_trial(where.device, quick)
    with caller.runner() as runner:
        return measure_into(path, runner, trial, force)


def destination(output: str | os.PathLike[str], force: bool) -> Path:
    path = Path(os.path.expanduser(output))
    if path.suffix.lower() != ".toml" or path.is_dir():
        raise UsageError(f"{path} is not a .toml file. Name one, as in --output lab.toml.")
    if os.path.lexists(path) and not force:
        raise UsageError(f"{path} exists. Name another file with --output, or pass --force.")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise UsageError(f"Cannot write in the folder {path.parent}. Name another with --output.")
    return path


def calibration_trial(device: str | None, quick: bool) -> Trial[Calibrate]:
    where = Where(device=device or local_accelerator() or "cpu", timeout="30m")
    return where.trials(_TARGET)[0].doing(Calibrate(quick))


def measure_into(
    path: Path, runner: Runner, trial: Trial[Calibrate], force: bool
) -> CalibrateResult:
    record = runner.run(trial, why="to measure the device")
    result = CalibrateResult(environment=about(_TARGET, [record])["environment"])
    found = record.findings
    if found is None:
        result.reason = record.detail
        return result
    _summarise(result, found)
    if not (result.memory_bytes_per_second and _matmul_rates(result).get("fp32_tflops")):
        result.reason = "The basic operators could not be timed. Free the device and try again."
        return result
    facts = ", ".join(f"{name} {result.environment[name]}" for name in ("trainprobe", "torch"))
    header = f"# Measured by `trainprobe calibrate` ({facts}). Simulate it with --gpu.\n"
    try:
        with path.open("w" if force else "x", encoding="utf-8") as file:
            file.write(header + as_toml(_table(result, found)))
    except OSError as error:
        raise UsageError(f"Cannot write {path} ({error.strerror}).") from None
    result.file = str(path)
    return result


def _summarise(result: CalibrateResult, found: DeviceFindings) -> None:
    result.device, result.warnings = found.gpu.title, found.warnings
    result.capacity_bytes, result.context_bytes = found.capacity_bytes, found.context_bytes
    result.largest_workspace_bytes = max((row.bytes for row in found.workspaces), default=None)
    best: dict[tuple[str, str], float] = {}
    for timing in found.timings:
        if timing.probe == "launch":
            result.launch_seconds = timing.seconds
        elif timing.probe == "add":  # two operands and a result, in fp32
            result.memory_bytes_per_second = 12 * timing.shape[0] / timing.seconds
        elif timing.probe != "upload":
            key = timing.probe, timing.precision
            best[key] = max(best.get(key, 0.0), _flops(timing, found.gpu) / timing.seconds / 1e12)
    result.rates = [Rate(*key, tflops) for key, tflops in best.items()]


def _flops(timing: OperatorTime, gpu: Gpu) -> float:
    return kernels_of(probe_operator(timing, gpu), Setting(gpu, {}))[0].useful_flops


def _matmul_rates(result: CalibrateResult) -> dict[str, float]:
    products = (rate for rate in result.rates if rate.operator == "matmul")
    return {f"{rate.precision}_tflops": float(f"{rate.tflops:.4g}") for rate in products}


def _table(result: CalibrateResult, found: DeviceFindings) -> dict[str, Any]:
    """A catalogue card keeps its peaks and links. Any other's peaks are the best rates seen."""
    gpu, base = found.gpu, _catalogue_name(found.gpu)
    table: dict[str, Any] = {"schema": 1, **({"base": base} if base else {}), "title": gpu.title}
    table["memory"] = f"{found.capacity_bytes // _MIB} MiB"
    table["context"] = f"{-(-found.context_bytes // _MIB)} MiB"
    table |= {"capability": "{}.{}".format(*gpu.capability), "sm_count": gpu.sm_count}
    if gpu.l2_bytes:
        table["l2"] = f"{gpu.l2_bytes >> 10} KiB"
    if not base:
        table |= _matmul_rates(result)
        table["memory_bandwidth"] = f"{(result.memory_bytes_per_second or 0) / 1e9:.3f} GB/s"
    rounded = (row._replace(seconds=float(f"{row.seconds:.4g}")) for row in found.timings)
    table["timings"] = [row._asdict() for row in rounded]
    table["workspaces"] = [row._asdict() for row in found.workspaces]
    return table


def _catalogue_name(gpu: Gpu) -> str | None:
    try:
        known = find_gpu(gpu.title)
    except UsageError:
        return None
    same = (known.capability, known.sm_count) == (gpu.capability, gpu.sm_count)  # not a MIG slice
    return known.name if same else None
