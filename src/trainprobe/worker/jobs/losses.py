"""How to call a model and score it when the job does not say."""

import inspect
from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from trainprobe.errors import UsageError
from trainprobe.worker.nesting import tensors_in

_LABEL_KEYS = ("labels", "start_positions", "end_positions")
_GIVE_A_LOSS = "Give the Job a loss=lambda model, batch: ..."


def model_inputs(batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that the model takes from a batch, without the labels."""
    if isinstance(batch, Mapping):
        return (), {key: value for key, value in batch.items() if key not in _LABEL_KEYS}
    if not isinstance(batch, list | tuple):
        return (batch,), {}
    if len(batch) == 2 and isinstance(batch[0], Mapping):
        return (), dict(batch[0])
    return tuple(batch[:-1] if len(batch) > 1 else batch), {}


def predict(model: nn.Module, batch: Any) -> Any:
    """The model's outputs for a batch."""
    args, kwargs = model_inputs(batch)
    return _call(model, args, kwargs)


def default_loss(model: nn.Module, batch: Any) -> Any:
    """The usual loss for the batch's form."""
    if isinstance(batch, Mapping):
        output = _call(model, (), batch)
        if (own := own_loss(output)) is not None:
            return own
        if any(key in batch for key in _LABEL_KEYS):
            raise UsageError(f"The model was given labels but returned no loss. {_GIVE_A_LOSS}")
        return _mean(output)
    if not isinstance(batch, list | tuple) or len(batch) == 1:
        return _mean(predict(model, batch))
    target = batch[-1]
    if not isinstance(target, torch.Tensor):  # detectors take their targets and return losses
        return _call(model, tuple(batch), {})
    return _compare(predict(model, batch), target)


def total(loss: Any) -> torch.Tensor:
    """One number from a loss, a dict or sequence of losses, or an output that has a loss."""
    own = own_loss(loss)
    parts = list(tensors_in(loss if own is None else own))
    if not parts or any(part.numel() != 1 for part in parts):
        found = [tuple(part.shape) for part in parts] or type(loss).__name__
        raise UsageError(
            f"The loss must be a tensor with one element, or a dict of them, not {found}. "
            "Return it from the Job's loss(model, batch), reduced with .mean()."
        )
    return reduce(torch.add, parts)


def _call(model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    try:
        return model(*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(model.forward).bind(*args, **kwargs)
        except TypeError as mismatch:
            raise UsageError(
                f"The batch does not match the model's forward: {mismatch}. {_GIVE_A_LOSS}"
            ) from None
        raise


def own_loss(output: Any) -> Any:
    return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)


def _float_outputs(output: Any) -> list[torch.Tensor]:
    outputs = [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]
    if not outputs:
        raise UsageError(f"The model returned no floating-point tensor. {_GIVE_A_LOSS}")
    return outputs


def _mean(output: Any) -> list[torch.Tensor]:
    return [tensor.mean() for tensor in _float_outputs(output)]


def _compare(output: Any, target: torch.Tensor) -> list[torch.Tensor]:
    """Score the first output, and auxiliary heads of the same shape."""
    outputs = _float_outputs(output)
    return [_score(head, target) for head in outputs if head.shape == outputs[0].shape]


def _score(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    if target.is_floating_point():
        if output.squeeze().shape == target.squeeze().shape:
            return functional.mse_loss(output, target.reshape(output.shape))
    elif output.dim() > 1:
        # Where both readings match, three axes are taken for (batch, token, class).
        classes_second = output.shape[:1] + output.shape[2:] == target.shape
        if output.shape[:-1] == target.shape and (output.dim() == 3 or not classes_second):
            return functional.cross_entropy(output.flatten(0, -2), target.flatten().long())
        if classes_second:
            return functional.cross_entropy(output, target.long())
    raise UsageError(
        f"No default loss compares outputs of shape {tuple(output.shape)} with {target.dtype} "
        f"targets of shape {tuple(target.shape)}. {_GIVE_A_LOSS}"
    )
