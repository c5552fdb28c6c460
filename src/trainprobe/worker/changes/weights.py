"""--no-weights: pretrained models keep their random initial values, and nothing is downloaded."""

import functools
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
