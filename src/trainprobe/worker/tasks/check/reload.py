"""The `reload` check: save a trained model, and load it into an untrained one elsewhere."""

import math
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trainprobe.records.check_trials import KEPT, Mark, SavedModel
from trainprobe.records.checks import Check, Reload, Status
from trainprobe.records.wording import listed
from trainprobe.units import format_size
from trainprobe.worker.hooks.hooks import Hooks
from trainprobe.worker.nesting import leaves, tensors
from trainprobe.worker.tasks.check import census
from trainprobe.worker.tasks.check.session import seed_all
from trainprobe.worker.tasks.check.subjects import Call, Subject, evaluating, signature
from trainprobe.worker.tasks.check.values import brief, difference, flaw, magnitude, mark

# Kernels may add in another order when the same numbers lie at another address.
_ROUNDING = 16 * torch.finfo(torch.float32).eps
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_DROPOUTS = (
    functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d,
    functional.alpha_dropout,
)  # fmt: skip


class Unchecked(Exception):
    """Ends the check of one model early, with this answer."""

    def __init__(self, status: Status, detail: str) -> None:
        super().__init__(detail)
        self.check = Check("reload", status, detail)


@dataclass
class Reference:
    """What the trained model did, for the other process to compare with."""

    call: Call
    outputs: dict[str, torch.Tensor]
    noise: float  # between two calls
    state: dict[str, Mark]
    attributes: dict[str, Mark]


def save(subject: Subject, stem: str, scratch: Path, hooks: Hooks, kind: str) -> SavedModel:
    """Raises Unchecked."""
    model, call, label = subject.model, subject.calls[0], subject.label
    pretrained = census.is_pretrained(model)
    path = scratch / KEPT / (stem if pretrained else f"{stem}.pt")
    began = time.perf_counter()
    try:
        _write(model, path, pretrained)
    except Exception as error:
        raise Unchecked("fail", f"{label} cannot be saved: {brief(error)}.") from None
    seconds = time.perf_counter() - began
    state, attributes = _state(model), _attributes(model)
    try:
        with _DropoutWatch(hooks) as watch:
            outputs = _outputs(model, call, kind)
    except Exception as error:
        raise Unchecked("skip", f"{label} does not run in eval mode: {brief(error)}.") from None
    _judge_outputs(label, outputs, watch.place)
    reference = Reference(call, outputs, 0.0, state, attributes)
    if kind != "cpu" and attributes == _attributes(model):
        reference.noise = _largest_difference(outputs, _outputs(model, call, kind))
    try:
        torch.save(reference, scratch / f"{stem}.reference")
    except Exception as error:
        detail = f"The inputs of {label} cannot be sent to another process: {brief(error)}."
        raise Unchecked("skip", detail) from None
    size = sum(file.stat().st_size for file in ([*path.iterdir()] if pretrained else [path]))
    evidence = Reload(label, "save_pretrained" if pretrained else "state_dict", size, seconds)
    return SavedModel(label, signature(model), stem, evidence)


def outside_adapter(model: nn.Module) -> list[str]:
    """The trainable weights of a PEFT model that its adapter's checkpoint would lose."""
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(model, peft.PeftModel):
        return []
    if any(config.is_prompt_learning for config in model.peft_config.values()):
        return []  # these save the prompts that they compute, not their weights
    states = (peft.get_peft_model_state_dict(model, adapter_name=n) for n in model.peft_config)
    saved = {tensor.data_ptr() for state in states for tensor in tensors(state).values()}
    trainable = ((name, w) for name, w in model.named_parameters() if w.requires_grad)
    return [name for name, weight in trainable if weight.data_ptr() not in saved]


def read_reference(saved: SavedModel, scratch: Path) -> Reference:
    return torch.load(scratch / f"{saved.stem}.reference", weights_only=False)


def compare(
    untrained: nn.Module, saved: SavedModel, scratch: Path, kind: str
) -> tuple[Check, float]:
    """The answer, and the largest difference. Raises Unchecked."""
    reference, label, method = read_reference(saved, scratch), saved.label, saved.reload.method
    model = _load(untrained, saved, scratch / KEPT)
    state, attributes = _state(model), _attributes(model)
    try:
        outputs = _outputs(model, reference.call, kind)
    except Exception as error:
        cause = _cause(reference, state, attributes)
        raise Unchecked("fail", f"Reloaded, {label} raises {brief(error)}. {cause}") from None
    largest = _largest_difference(reference.outputs, outputs)
    scale = max(map(magnitude, reference.outputs.values()))
    allowed = max(_ROUNDING * scale, 4 * reference.noise) if state == reference.state else 0
    if largest > allowed:
        amount = f"by up to {largest:.3g}" if math.isfinite(largest) else "in shape or in NaNs"
        detail = f"After a reload by {method}, the outputs of {label} differ {amount}."
        return Check("reload", "fail", f"{detail} {_cause(reference, state, attributes)}"), largest
    same = f"the same up to rounding ({largest:.2g})" if largest else "bit-identical"
    cost = f"{format_size(saved.reload.file_bytes)}, saved in {saved.reload.save_seconds:.2f} s"
    return Check("reload", "pass", f"{label}: outputs are {same} after {method} ({cost})."), largest


def _write(model: Any, path: Path, pretrained: bool) -> None:
    if pretrained:
        model.save_pretrained(path)
    else:
        state = model.state_dict()  # changed in place, to keep the versions that it carries
        state.update({name: t.cpu() for name, t in state.items() if isinstance(t, torch.Tensor)})
        torch.save(state, path)


def _load(untrained: Any, saved: SavedModel, folder: Path) -> nn.Module:
    try:
        if saved.reload.method == "state_dict":
            untrained.load_state_dict(torch.load(folder / f"{saved.stem}.pt", weights_only=False))
            return untrained
        attention = untrained.config._attn_implementation
        model = type(untrained).from_pretrained(folder / saved.stem, attn_implementation=attention)
    except TypeError as error:
        detail = f"{saved.label} takes more than a folder to load: {brief(error)}."
        raise Unchecked("skip", f"{detail} Test its own loading with --resume-args.") from None
    except Exception as error:
        text = " ".join(str(error).split())[:400]
        detail = f"The {saved.reload.method} checkpoint of {saved.label} does not load: {text}"
        raise Unchecked("fail", detail) from None
    # As the program would: the same device, and each tensor in the dtype that it chose.
    wanted = dict([*untrained.named_parameters(), *untrained.named_buffers()])
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        tensor.data = tensor.data.to(wanted.get(name, tensor).dtype)
    return model.to(next(untrained.parameters()).device)


class _DropoutWatch(TorchFunctionMode):
    """Notices dropout that ignores evaluation mode."""

    def __init__(self, hooks: Hooks) -> None:
        super().__init__()
        self.place = ""
        self._hooks = hooks

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        drops = func in _DROPOUTS and kwargs.get("training") and kwargs.get("p")
        if drops or (func is functional.scaled_dot_product_attention and kwargs.get("dropout_p")):
            self.place = self.place or str(self._hooks.places.site() or func.__name__)
        return func(*args, **kwargs)


def _judge_outputs(label: str, outputs: dict[str, torch.Tensor], dropout: str) -> None:
    if dropout:
        detail = f"{label} applies dropout in eval mode, at {dropout}, so its outputs are random."
        raise Unchecked("fail", f"{detail} Make it depend on self.training.")
    if not outputs:
        raise Unchecked("skip", f"{label} returns no tensors to compare.")
    if all(flaw(output) == "NaN" for output in outputs.values()):
        detail = f"In eval mode the outputs of {label} hold NaN. Look at its running statistics."
        raise Unchecked("fail", detail)


def _outputs(model: nn.Module, call: Call, kind: str) -> dict[str, torch.Tensor]:
    seed_all(0)  # a model may sample, as a variational autoencoder does
    cudnn, attention = torch.backends.cudnn, torch.backends.mha
    before = cudnn.benchmark, attention.get_fastpath_enabled()
    cudnn.benchmark = False  # or each process would choose its own kernels
    attention.set_fastpath_enabled(False)
    try:
        with evaluating(model), call.precision(kind):
            return {name: tensor.cpu() for name, tensor in tensors(call(model)).items()}
    finally:
        cudnn.benchmark = before[0]
        attention.set_fastpath_enabled(before[1])


def _largest_difference(ours: dict[str, torch.Tensor], theirs: dict[str, torch.Tensor]) -> float:
    if ours.keys() != theirs.keys():
        return math.inf
    return max((difference(ours[name], theirs[name]) for name in ours), default=0.0)


def _state(model: nn.Module) -> dict[str, Mark]:
    return {name: mark(tensor) for name, tensor in tensors(model.state_dict()).items()}


def _attributes(model: nn.Module) -> dict[str, Mark]:
    """The tensors, numbers and hidden layers that a model holds outside its state_dict."""
    saved = model.state_dict().keys()
    found: dict[str, Any] = {name: b for name, b in model.named_buffers() if name not in saved}
    known = {id(each) for each in (*model.modules(), *model.parameters())}
    for prefix, part in model.named_modules():
        own = {name: value for name, value in vars(part).items() if name not in _MODULE_INTERNALS}
        for name, value in leaves(own, path=prefix):
            if id(value) in known:
                continue
            if isinstance(value, nn.Module):
                found |= dict(value.named_parameters(prefix=name))
            elif isinstance(value, torch.Tensor | int | float):
                found[name] = value
            elif type(value).__module__ == "numpy" and value.dtype.kind in "fiub":
                found[name] = torch.tensor(value.copy())
    return {name: mark(value) for name, value in found.items()}


def _cause(reference: Reference, state: dict[str, Mark], attributes: dict[str, Mark]) -> str:
    if names := _differing(reference.state, state):
        return f"These did not come back as they were saved: {listed(names)}."
    if names := _differing(reference.attributes, attributes):
        return (
            f"State outside state_dict differs: {listed(names)}. Keep it in a parameter, a "
            "persistent buffer (register_buffer) or an nn.ModuleList."
        )
    return "Its state_dict is the same, so the outputs depend on state kept outside the model."


def _differing(before: dict[str, Mark], after: dict[str, Mark]) -> list[str]:
    return [name for name in before | after if before.get(name) != after.get(name)]
