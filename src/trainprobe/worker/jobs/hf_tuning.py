"""What people add to a Hugging Face model to fine-tune it: quantisation, LoRA and a fused loss."""

import importlib.util
from typing import Any

import torch
from torch import nn

from trainprobe.errors import UsageError
from trainprobe.worker.jobs.flags import Flags

_PEFT_TASKS = {
    "causal-lm": "CAUSAL_LM",
    "seq2seq": "SEQ_2_SEQ_LM",
    "sequence-classification": "SEQ_CLS",
    "token-classification": "TOKEN_CLS",
    "question-answering": "QUESTION_ANS",
}
_OUTLIER_THRESHOLD = 6.0  # as in BitsAndBytesConfig


def adapt(model: Any, task: str, flags: Flags, compute: torch.dtype) -> nn.Module:
    """`compute` is the dtype that quantised layers multiply in."""
    if flags.fused_loss and not fuse_loss(model):
        raise UsageError(f"Liger has no fused loss for {type(model).__name__}. Leave the flag out.")
    if flags.quantize:
        _quantise(model, flags.quantize, compute)
    if not flags.lora:
        return model
    peft = require("peft", "--lora")
    adapters = peft.LoraConfig(
        task_type=_PEFT_TASKS.get(task),
        r=flags.lora,
        lora_alpha=2 * flags.lora,
        target_modules="all-linear",
    )
    return peft.get_peft_model(model, adapters)


def fuse_loss(model: Any) -> bool:
    """Have Liger compute the head and its loss in chunks. False if it does not know the model."""
    patches = require("liger_kernel.transformers.monkey_patch", "--fused-loss")
    patch = patches.MODEL_TYPE_TO_APPLY_LIGER_FN.get(model.config.model_type)
    if patch is None or not model.can_generate():
        return False
    others = dict.fromkeys(("rope", "rms_norm", "layer_norm", "swiglu", "geglu"), False)
    patches._apply_liger_kernel_to_instance(model, fused_linear_cross_entropy=True, **others)
    return True


def require(module: str, flag: str) -> Any:
    package = module.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        raise UsageError(f"{flag} needs {package}. Run: pip install {package.replace('_', '-')}")
    return importlib.import_module(module)


def _quantise(model: Any, kind: str, compute: torch.dtype) -> None:
    """Every linear layer but the head, as from_pretrained does. They shrink on the device."""
    layers = require("bitsandbytes.nn", "--quantize")
    body, head = model.base_model, model.get_output_embeddings()
    for name, old in list(body.named_modules()):
        turned = type(old).__name__ == "Conv1D"
        if old is head or not (turned or type(old) is nn.Linear):
            continue
        weight = old.weight.data.t() if turned else old.weight.data
        new = _layer(layers, kind, weight.contiguous(), compute)
        new.bias = old.bias
        body.set_submodule(name, new)
    setattr(model, "is_loaded_in_4bit" if kind == "nf4" else "is_loaded_in_8bit", True)


def _layer(layers: Any, kind: str, weight: torch.Tensor, compute: torch.dtype) -> Any:
    sizes = (weight.shape[1], weight.shape[0], False)
    if kind == "nf4":
        layer = layers.Linear4bit(*sizes, compute, quant_type="nf4", device="meta")
        layer.weight = layers.Params4bit(weight, False, quant_type="nf4", module=layer)
    else:
        layer = layers.Linear8bitLt(*sizes, False, _OUTLIER_THRESHOLD, device="meta")
        layer.weight = layers.Int8Params(weight, False, has_fp16_weights=False)
    return layer
