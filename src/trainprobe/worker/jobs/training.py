"""The pieces of the training loop: build the state, make a batch, take a step."""

import random
import re
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainprobe.errors import UsageError
from trainprobe.job import Job
from trainprobe.worker.jobs.batches import move
from trainprobe.worker.jobs.checkpointing import enable_checkpointing
from trainprobe.worker.jobs.flags import EIGHT_BIT_OPTIMIZERS, Flags
from trainprobe.worker.jobs.hf_tuning import require
from trainprobe.worker.jobs.losses import default_loss, predict, total
from trainprobe.worker.jobs.parallel import accumulating, distribute

AUTOCAST_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
WEIGHT_DTYPES = {"fp16-true": torch.float16, "bf16-true": torch.bfloat16}

# Each skip halves the loss scale, so after this many it has gone from 2**16 to 2**-16.
MOST_SKIPS = 32
_LEARNING_RATE = 1e-4
_OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "adamw": ("AdamW", {}),
    "adam": ("Adam", {}),
    "sgd": ("SGD", {}),
    "sgd-momentum": ("SGD", {"momentum": 0.9}),
    "rmsprop": ("RMSprop", {}),
    "adagrad": ("Adagrad", {}),
    "adafactor": ("Adafactor", {}),
}
_IMPLEMENTATIONS = {
    None: {},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
    "for-loop": {"foreach": False},
}


@dataclass
class State:
    """A job in training. A Job's own `save` and `load` are given this."""

    job: Job
    flags: Flags
    device: str
    model: nn.Module
    optimizer: torch.optim.Optimizer | None  # None under --inference
    scaler: torch.amp.GradScaler  # enabled only for fp16 training
    updates: int = 0  # steps that the scaler did not skip


def build_state(job: Job, flags: Flags, device: str) -> State:
    """Seed, set the backend flags, and build the model and optimizer on `device`."""
    _set_globals(flags)
    model = _build_model(job, flags)
    if flags.compile:
        model.compile()
    if flags.parallel:
        model = distribute(model, flags, _kind(device), AUTOCAST_DTYPES.get(flags.precision))
    else:
        model.to(device)
    optimizer = None if flags.inference else _build_optimizer(job, flags, model)
    scaled = flags.precision == "fp16" and not flags.inference
    scaler = torch.amp.GradScaler(_kind(device), enabled=scaled)
    return State(job, flags, device, model, optimizer, scaler)


def make_batch(state: State, size: int | None = None) -> Any:
    """A new batch on the device, of `--batch-size` samples unless `size` is given."""
    flags = state.flags
    batch = state.job.batch(flags.batch_size if size is None else size)
    if batch is None:
        raise UsageError("The Job's batch(n) returned None. Return the tensors for n samples.")
    return move(batch, state.device, WEIGHT_DTYPES.get(flags.precision), flags.channels_last)


def autocast(state: State) -> AbstractContextManager[Any]:
    """The context in which the forward pass runs."""
    dtype = AUTOCAST_DTYPES.get(state.flags.precision)
    return torch.autocast(_kind(state.device), dtype=dtype) if dtype else nullcontext()


def compute_loss(state: State, batch: Any) -> torch.Tensor:
    """The forward pass and the loss."""
    with autocast(state):
        if state.job.loss is None:
            return total(default_loss(state.model, batch))
        return total(_call_own_loss(state, batch))


def infer(state: State, batch: Any) -> Any:
    """A forward pass without gradients. Only a Job's own loss knows how to call its model."""
    with torch.inference_mode(), autocast(state):
        return _call_own_loss(state, batch) if state.job.loss else predict(state.model, batch)


def train_step(state: State, batch: Any = None) -> torch.Tensor:
    """One optimizer step over `--accumulate` batches, new ones unless `batch` is given.

    Returns the last batch's loss, and leaves the gradients in place.
    """
    optimizer, scaler, count = state.optimizer, state.scaler, state.flags.accumulate
    assert optimizer is not None, "a state built for inference cannot train"
    for index in range(count):
        inputs = make_batch(state) if batch is None else batch
        if index == 0:
            optimizer.zero_grad(set_to_none=True)
        with accumulating(state.model, is_last=index == count - 1):
            loss = compute_loss(state, inputs)
        if not loss.requires_grad:
            raise UsageError(
                "The loss does not depend on a trainable parameter. Look for detach(), no_grad() "
                "or frozen weights, or pass --inference."
            )
        scaler.scale(loss / count if count > 1 else loss).backward()
    scale = scaler.get_scale()
    scaler.step(optimizer)
    scaler.update()
    if scaler.get_scale() >= scale:  # the scale falls exactly when a step is skipped
        state.updates += 1
    return loss.detach()


def _call_own_loss(state: State, batch: Any) -> Any:
    assert state.job.loss is not None
    try:
        return state.job.loss(state.model, batch)
    except (AttributeError, TypeError) as error:
        # The usual wrong guess is loss(output, target), which treats the model as a tensor.
        if isinstance(error, AttributeError):
            named = f"'{type(state.model).__name__}' object" in str(error)
            as_tensor = named and hasattr(torch.Tensor, str(error).split("'")[-2])
        else:
            words = re.findall(r"\w+", str(error))
            named = type(state.model).__name__ in words
            as_tensor = named and ("Tensor" in words or "operand" in words)
        if not as_tensor:
            raise
        raise UsageError(
            f"The Job's loss is called as loss(model, batch) and must run the model ({error}). "
            "For example: loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])"
        ) from None


def _kind(device: str) -> str:
    return device.partition(":")[0]


def _set_globals(flags: Flags) -> None:
    random.seed(flags.seed)
    torch.manual_seed(flags.seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(flags.seed)
    if flags.precision == "tf32":
        torch.backends.cuda.matmul.allow_tf32 = True
        torch.backends.cudnn.allow_tf32 = True
    if flags.cudnn_benchmark:
        torch.backends.cudnn.benchmark = True


def _build_model(job: Job, flags: Flags) -> nn.Module:
    model = job.model()
    if not isinstance(model, nn.Module):
        raise UsageError(f"The Job's model() must return an nn.Module, not {type(model).__name__}.")
    if flags.inference:
        model.eval()
    elif not model.training:  # otherwise keep the layers that the job froze with eval()
        model.train()
    if flags.checkpointing:
        enable_checkpointing(model)
    if flags.precision in WEIGHT_DTYPES:
        model.to(WEIGHT_DTYPES[flags.precision])
    if flags.channels_last:
        volumes = any(weight.dim() == 5 for weight in model.parameters())
        if volumes:  # Module.to rejects a layout that some weight's rank does not have
            nn.utils.convert_conv3d_weight_memory_format(model, torch.channels_last_3d)
        else:
            model.to(memory_format=torch.channels_last)
    return model


def _build_optimizer(job: Job, flags: Flags, model: nn.Module) -> torch.optim.Optimizer:
    params = [param for param in model.parameters() if param.requires_grad]
    if not params:
        raise UsageError("The model has no trainable parameters. Pass --inference to only run it.")
    lr = _LEARNING_RATE if flags.lr is None else flags.lr
    if flags.optimizer in EIGHT_BIT_OPTIMIZERS:
        optimizers = require("bitsandbytes.optim", f"--optimizer {flags.optimizer}")
        return getattr(optimizers, EIGHT_BIT_OPTIMIZERS[flags.optimizer])(params, lr=lr)
    if job.optimizer is None or flags.optimizer is not None:
        name, options = _OPTIMIZERS[flags.optimizer or "adamw"]
        implementation = _IMPLEMENTATIONS[flags.optimizer_impl]
        return getattr(torch.optim, name)(params, lr=lr, **options, **implementation)
    if flags.optimizer_impl is not None:
        raise UsageError(
            "--optimizer-impl cannot change the Job's own optimizer. Set foreach= or fused= there, "
            "or replace it with --optimizer."
        )
    optimizer = _call_own_optimizer(job, params)
    if flags.lr is not None:
        for group in optimizer.param_groups:
            group["lr"] = flags.lr
    return optimizer


def _call_own_optimizer(job: Job, params: list[nn.Parameter]) -> torch.optim.Optimizer:
    assert job.optimizer is not None
    example = "For example: optimizer=lambda params: torch.optim.AdamW(params, lr=1e-4)"
    try:
        optimizer = job.optimizer(params)
    except AttributeError as error:
        if error.obj is not params:
            raise
        message = f"The Job's optimizer is given a list of parameters, not the model. {example}"
        raise UsageError(message) from None
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"The Job's optimizer returned a {type(optimizer).__name__}. {example}")
    return optimizer
