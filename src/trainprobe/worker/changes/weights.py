"""--no-weights: pretrained models keep their random initial values, and nothing is downloaded."""

import functools
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainprobe.errors import UsageError
from trainprobe.when_imported import when_imported

ASSUMPTION = (
    "Pretrained weights were not loaded. A Hugging Face model whose configuration states no dtype "
    "is taken to be stored in fp32."
)
_SPREAD = 0.02  # of the initial weights of most language models


class _Nothing(dict[str, Any]):
    """What a download returns instead. Loading it into a model changes nothing."""


def skip_pretrained(scratch: Path) -> None:
    _ignore_nothing()
    when_imported("torchvision.models", _skip_torchvision)
    when_imported("timm.models._builder", _skip_timm)
    when_imported("transformers.modeling_utils", functools.partial(_skip_transformers, scratch))


def _ignore_nothing() -> None:
    load = nn.Module.load_state_dict

    @functools.wraps(load)
    def load_state_dict(module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(state_dict, _Nothing):
            return load(module, module.state_dict())
        return load(module, state_dict, *args, **kwargs)

    nn.Module.load_state_dict = load_state_dict  # type: ignore[method-assign, assignment]
    torch.hub.load_state_dict_from_url = lambda *args, **kwargs: _Nothing()


def _skip_torchvision(models: Any) -> None:
    models.WeightsEnum.get_state_dict = lambda *args, **kwargs: _Nothing()


def _skip_timm(builder: Any) -> None:
    builder.load_pretrained = lambda *args, **kwargs: None


def _skip_transformers(scratch: Path, modeling: Any) -> None:
    """Every checkpoint resolves to an empty one, and transformers initialises what is missing."""
    if not hasattr(modeling, "_get_resolved_checkpoint_files"):
        raise UsageError("--no-weights needs transformers 4.50 or newer. Upgrade, or leave it out.")
    empty, header = scratch / "no-weights.safetensors", b'{"__metadata__":{"format":"pt"}}'
    empty.write_bytes(len(header).to_bytes(8, "little") + header)
    modeling._get_resolved_checkpoint_files = lambda *args, **kwargs: ([str(empty)], None)
    when_imported("transformers.quantizers.base", _quantise_on_load)
    _supply_weights_to_quantise(modeling.PreTrainedModel, [str(empty)])


def _quantise_on_load(base: Any) -> None:
    """A checkpoint that was published quantised is quantised afresh, where its method can be."""
    build = base.HfQuantizer.__init__

    @functools.wraps(build)
    def __init__(quantizer: Any, *args: Any, **kwargs: Any) -> None:
        build(quantizer, *args, **kwargs)
        quantizer.pre_quantized = quantizer.pre_quantized and quantizer.requires_calibration

    base.HfQuantizer.__init__ = __init__


def _supply_weights_to_quantise(base: Any, empty: list[str]) -> None:
    """transformers quantises only what it loads, and would leave missing weights in 16 bits."""
    load = inspect.getattr_static(base, "_load_pretrained_model")

    def loading(*args: Any, **kwargs: Any) -> Any:
        at = next(i for i, arg in enumerate(args) if isinstance(arg, nn.Module))
        model, given, files, *rest = args[at:]
        config = rest[0] if rest else None
        quantizer = kwargs.get("hf_quantizer") or getattr(config, "hf_quantizer", None)
        if files == empty and quantizer is not None and not quantizer.pre_quantized:
            given, files = _to_quantise(model, quantizer), None
        return load.__func__(*args[:at], model, given, files, *rest, **kwargs)

    base._load_pretrained_model = type(load)(loading)


def _to_quantise(model: nn.Module, quantizer: Any) -> dict[str, torch.Tensor]:
    def is_quantised(name: str, weight: nn.Parameter) -> bool:
        ask = getattr(quantizer, "param_needs_quantization", None)  # from transformers 4.57
        return ask(model, name) if ask else type(weight) is not nn.Parameter

    weights = {}
    for name, weight in model.named_parameters():
        if is_quantised(name, weight):
            owner = model.get_submodule(name.rpartition(".")[0])
            turned = getattr(getattr(owner, "source_cls", None), "__name__", "") == "Conv1D"
            weights[name] = _random(
                weight.shape[:: -1 if turned else 1], getattr(model, "dtype", None)
            )
    return weights


def _random(shape: Sequence[int], dtype: torch.dtype | None) -> torch.Tensor:
    """Made as a layer's weight is, so that on the virtual GPU a large one takes no memory."""
    layer = nn.Module()
    layer.weight = nn.Parameter(torch.empty(*shape, dtype=dtype, device="cpu"), False)
    return layer.weight.data.normal_(std=_SPREAD)
