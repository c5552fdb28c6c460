"""Compiled kernels from the Hugging Face Hub, which are never downloaded."""

import re
from types import ModuleType
from typing import Any

from trainprobe.gpu.device.card import card
from trainprobe.gpu.libraries.stand_ins.flash_attn import module_of
from trainprobe.gpu.libraries.stand_ins.flash_functions import Three, Two
from trainprobe.when_imported import when_imported

_PLAIN = (
    "Layers that could take kernels from the Hugging Face Hub ran as plain operators, which "
    "usually need more memory and time."
)


def install() -> None:
    when_imported("kernels", _replace)
    when_imported("transformers.integrations.hub_kernels", _replace_in_transformers)


def _replace(kernels: Any) -> None:
    kernels.get_kernel, kernels.kernelize = _get_kernel, _kernelize


def _replace_in_transformers(hub: Any) -> None:
    hub.lazy_load_kernel = _go_without


def _get_kernel(repo_id: str, *args: Any, **kwargs: Any) -> ModuleType:
    if kwargs.get("backend") == "cpu":  # going without it changes nothing on the card
        raise FileNotFoundError(f"trainprobe does not download the kernel {repo_id}")
    match = re.search(r"/(?:vllm-)?flash-attn([23]?)$", repo_id)
    if match is None:
        raise card.refuse(f"it uses the compiled kernel {repo_id} from the Hugging Face Hub")
    card.assume(f"The Hub's {repo_id} was not downloaded, and is simulated as FlashAttention.")
    return module_of(repo_id, Three if match[1] == "3" else Two)


def _kernelize(model: Any, *args: Any, **kwargs: Any) -> Any:
    if any(hasattr(type(module), "kernel_layer_name") for module in model.modules()):
        card.assume(_PLAIN)
    return model


def _go_without(*args: Any, **kwargs: Any) -> None:
    card.assume(_PLAIN)
