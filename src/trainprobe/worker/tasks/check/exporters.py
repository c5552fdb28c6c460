"""torch's two ONNX exporters and ONNX Runtime, around a model of plain tensors."""

import contextlib
import importlib
import importlib.util
import io
import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from trainprobe.worker.nesting import leaves, mapped, tensors
from trainprobe.worker.tasks.check.axes import Axis, Inputs
from trainprobe.worker.tasks.check.subjects import Call
from trainprobe.worker.tasks.check.values import NARROW

TITLES = {"dynamo": "the dynamo exporter", "torchscript": "the TorchScript exporter (dynamo=False)"}
INSTALL = "Run: pip install 'trainprobe[onnx]'"

_SINGLE_FILE_BYTES = 1 << 30  # protobuf holds 2 GiB at most


def missing(exporter: str) -> list[str]:
    needed = ("onnx", "onnxruntime", *(["onnxscript"] if exporter == "dynamo" else []))
    return [name for name in needed if importlib.util.find_spec(name) is None]


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """ONNX Runtime's CPU kernels are for fp32."""
    tensor = tensor.detach().cpu()
    return tensor.float() if tensor.dtype in NARROW else tensor


def move_to_host(model: nn.Module) -> None:
    """In place, since training is over and many models cannot be copied."""
    model.zero_grad()
    model.cpu()
    if any(tensor.dtype in NARROW for tensor in (*model.parameters(), *model.buffers())):
        model.float()
    for part in model.modules():
        for name, value in list(vars(part).items()):
            if not name.startswith("_") and any(not t.is_cpu for t in tensors(value).values()):
                vars(part)[name] = mapped(on_host, value)
        if hasattr(getattr(part, "config", None), "use_cache"):
            part.config.use_cache = False  # type: ignore[union-attr]


class EverythingOnHost(TorchFunctionMode):
    """For a forward pass that names its device, as in torch.arange(n, device="cuda")."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {key: "cpu" if key == "device" else v for key, v in (kwargs or {}).items()}
        name = getattr(func, "__name__", "").strip("_")
        if name == "cuda":
            return args[0]
        if name == "to":
            args = ["cpu" if isinstance(value, str | torch.device) else value for value in args]
        return func(*args, **kwargs)


class Flat(nn.Module):
    """The model, with its inputs in a row and its dictionary outputs unwrapped."""

    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__()
        self.model = model
        self.call = call
        self.input_names = list(call.tensors())
        self.context: Any = contextlib.nullcontext

    def outputs(self, inputs: Inputs) -> dict[str, torch.Tensor]:
        with self.context():
            found = leaves(self.call.with_tensors(inputs)(self.model))
            return {_output_name(path): t for path, t in found if isinstance(t, torch.Tensor)}

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.outputs(dict(zip(self.input_names, inputs, strict=True))).values())


def _output_name(path: str) -> str:
    return path if re.match(r"[A-Za-z]", path) else f"output_{path}".rstrip("_")


def write(
    flat: Flat, example: Inputs, axes: list[Axis], path: Path, exporter: str, opset: int | None
) -> None:
    dims: dict[str, dict[int, str]] = {name: {} for name in example}
    for axis in axes:
        for name, dim in axis.places:
            dims[name][dim] = axis.name
    names = [name + "_out" * (name in example) for name in flat.outputs(example)]
    options: dict[str, Any] = {"input_names": list(example), "output_names": names}
    if exporter == "dynamo":
        size = sum(
            tensor.nbytes for tensor in flat.state_dict().values() if torch.is_tensor(tensor)
        )
        options |= {"dynamic_shapes": (tuple(dims.values()),), "verbose": False}
        options["external_data"] = size > _SINGLE_FILE_BYTES
    else:
        options["dynamic_axes"] = {name: found for name, found in dims.items() if found}
    with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")  # the cases test what they warn of
        torch.onnx.export(
            flat.eval(),
            tuple(example.values()),
            str(path),
            dynamo=exporter == "dynamo",
            opset_version=opset,
            **options,
        )


def fixed_size(error: BaseException) -> str:
    """The size to which the dynamo exporter had to fix an axis, if that is its error."""
    found = re.search(r"(?:static shape of|to be a constant) \(?(\d+)", str(error))
    return found[1] if found else ""


class Runtime:
    """An exported file, loaded."""

    def __init__(self, path: Path) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        onnxruntime = importlib.import_module("onnxruntime")
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = torch.get_num_threads()
        self._session = onnxruntime.InferenceSession(
            str(path), options, providers=["CPUExecutionProvider"]
        )
        self.shapes = {each.name: each.shape for each in self._session.get_inputs()}
        imports = importlib.import_module("onnx").load(path, load_external_data=False).opset_import
        self.opset = next((each.version for each in imports if not each.domain), None)

    def fixed(self, axis: Axis) -> str:
        """Where the file holds a number for an axis that was declared dynamic."""
        for name, dim in axis.places:
            if name in self.shapes and isinstance(size := self.shapes[name][dim], int):
                return f"axis {dim} of {name} ({axis.name}) came out fixed at {size}"
        return ""

    def __call__(self, inputs: Inputs) -> list[torch.Tensor]:
        feed = {name: inputs[name].contiguous().numpy() for name in self.shapes}
        return [torch.from_numpy(output) for output in self._session.run(None, feed)]
