"""The task behind `calibrate`: describe the device, and time the probes on it."""

import platform
from collections.abc import Iterator
from itertools import product
from typing import Any

import psutil
import torch

from trainprobe.records.activity import Activity
from trainprobe.records.calibration import Calibrate, DeviceFindings
from trainprobe.records.gpu import Gpu, OperatorTime, Workspace
from trainprobe.records.modes import parse_mode
from trainprobe.records.record import Record
from trainprobe.records.trial import Trial
from trainprobe.worker.channel import Channel
from trainprobe.worker.devices.base import Device
from trainprobe.worker.devices.select import open_device
from trainprobe.worker.launch.frames import first_line
from trainprobe.worker.tasks.bench import machine
from trainprobe.worker.tasks.bench.switches import switched_on
from trainprobe.worker.tasks.calibrate.probes import measure_workspaces, time_probe

Shapes = dict[str, list[tuple[int, ...]]]

# Large enough to fill a B200, and together within 1.5 GiB.
_ON_GPU: Shapes = {
    "matmul": [(4096, 4096, 4096), (16384, 1024, 4096), (16384, 3072, 768)],
    "convolution": [(64, 256, 28, 3), (128, 512, 14, 3), (64, 64, 56, 3), (128, 1024, 14, 1)],
    "attention": [(8, 16, 2048), (32, 12, 512)],
    "add": [(1 << 26,)],
    "upload": [(1 << 24,)],
    "launch": [(8,)],
}
_ON_CPU: Shapes = {
    "matmul": [(512, 512, 512), (1024, 256, 1024), (1024, 768, 192)],
    "convolution": [(4, 128, 28, 3), (8, 256, 14, 3), (4, 64, 56, 3), (8, 512, 14, 1)],
    "attention": [(2, 4, 512), (4, 8, 128)],
    "add": [(1 << 23,)],
    "upload": [(1 << 22,)],
    "launch": [(8,)],
}
_LAYERS = [(32, 64, 56), (32, 256, 28), (32, 1024, 7)]  # batch, channels and side
# A device that is not NVIDIA's is simulated with the kernels of this one.
_STAND_IN_CAPABILITY, _STAND_IN_CORES = (8, 6), 16


def calibrate(trial: Trial[Calibrate], channel: Channel) -> Record[DeviceFindings]:
    device, quick = open_device(trial, track=False), trial.task.quick
    torch.zeros(1, device=device.kind)
    device.read()  # what is in use beyond a fresh context is other processes'
    found = DeviceFindings(_identify(device.kind))
    seconds = 0.02 if quick else 0.4 if device.kind == "cpu" else 2.0
    for probe, precision, shape in _probes(device.kind, quick):
        channel.progress(f"timing {probe} in {precision}")
        try:
            with switched_on(parse_mode(precision)):
                taken = time_probe(
                    probe, precision, shape, device.kind, seconds, device.synchronize
                )
            found.timings.append(OperatorTime(probe, precision, shape, taken))
        except (RuntimeError, TypeError) as error:
            reason = first_line(error)
            found.warnings.append(f"{probe} {shape} in {precision} was not timed: {reason}")
    if device.kind == "cuda":
        channel.progress("measuring convolution workspaces")
        found.workspaces = list(_workspaces(device, quick))
    _note_memory(found, device)
    found.versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    return Record(findings=found)


def _identify(kind: str) -> Gpu:
    """Its memory and context come later, once the libraries have loaded."""
    title = machine.describe(kind, simulated=False)["device"]
    if kind != "cuda":
        cores = torch.get_num_threads() if kind == "cpu" else _STAND_IN_CORES
        return Gpu("", title, 0, _STAND_IN_CAPABILITY, 0, cores)
    facts: Any = torch.cuda.get_device_properties(0)
    capability = _STAND_IN_CAPABILITY if torch.version.hip else (facts.major, facts.minor)
    l2_bytes = getattr(facts, "L2_cache_size", None) or None
    return Gpu("", title, 0, capability, 0, facts.multi_processor_count, l2_bytes=l2_bytes)


def _precisions(kind: str) -> list[str]:
    """Those that the device has hardware for. The others are predicted from fp32."""
    modes = {name: parse_mode(name) for name in ("fp32", "tf32", "fp16", "bf16")}
    if kind == "cpu" or (kind == "cuda" and torch.cuda.get_device_capability() < (7, 0)):
        del modes["fp16"]
    return [
        name
        for name, mode in modes.items()
        if not (machine.lacks(mode, kind) or machine.emulates(mode, kind))
    ]


def _probes(kind: str, quick: bool) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    for probe, shapes in (_ON_CPU if kind == "cpu" else _ON_GPU).items():
        precisions = _precisions(kind) if len(shapes[0]) > 1 else ["fp32"]
        for precision, shape in product(precisions, shapes[:1] if quick else shapes):
            if (probe, precision) != ("attention", "tf32"):  # it ignores that switch
                yield probe, precision, shape


def _workspaces(device: Device, quick: bool) -> Iterator[Workspace]:
    layers = _LAYERS[:1] if quick else _LAYERS
    for precision, last, layer, window in product(
        _precisions("cuda"), (False, True), layers, (1, 3)
    ):
        try:
            with switched_on(parse_mode(precision)):
                found = measure_workspaces(precision, last, (*layer, window))
        except RuntimeError as error:
            if not device.is_oom(error):
                raise
        else:
            yield from found


def _note_memory(found: DeviceFindings, device: Device) -> None:
    activity = Activity()
    found.context_bytes = device.read().outside
    device.describe(activity)
    found.capacity_bytes = activity.capacity + activity.others
    if device.kind == "cpu":
        found.capacity_bytes = psutil.virtual_memory().total
    if activity.others:
        found.warnings.append(
            "Other processes were using the device, so its speeds and its context may be wrong."
        )
