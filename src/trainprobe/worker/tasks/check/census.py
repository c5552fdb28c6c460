"""Finding the program's models, optimizers and the like, and the names that it knows them by."""

import gc
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from trainprobe.worker.launch.frames import is_user_file
from trainprobe.worker.tasks.check.values import flaw

T = TypeVar("T")

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_NO_NAME = ("self", "_", "m", "p", "param", "module", "layer")


def instances(kind: type[T]) -> list[T]:
    """Every live object of that class. isinstance() would wake lazy proxies."""
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside torch.compile and the data-parallel wrappers."""
    if isinstance(model, _PARALLEL):
        return unwrapped(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else unwrapped(inner)


def flawed_loss() -> torch.Tensor | None:
    """A live scalar that is not finite, and that backward() could be called on."""
    scalars = (t for t in instances(torch.Tensor) if type(t) is torch.Tensor and t.dim() == 0)
    return next((t for t in scalars if t.requires_grad and not t.is_leaf and flaw(t)), None)


def outermost() -> list[nn.Module]:
    """The modules that have weights and are part of no other."""
    modules = [m for m in instances(nn.Module) if "_modules" in vars(m) and unwrapped(m) is m]
    inside = {id(child) for module in modules for child in module.children()}
    return [m for m in modules if id(m) not in inside and next(m.parameters(), None) is not None]


def variables() -> dict[int, str]:
    """What the program's own running code calls its modules and tensors, by id."""
    scopes = []
    frame: Any = sys._getframe()
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            scopes.append(frame.f_locals)
        frame = frame.f_back
    names: dict[int, str] = {}
    for scope in (vars(sys.modules["__main__"]), *reversed(scopes)):
        for name, value in list(scope.items()):
            if issubclass(type(value), nn.Module | torch.Tensor) and name not in _NO_NAME:
                names.setdefault(id(unwrapped(value) if callable(value) else value), name)
    return names


def labelled(models: Iterable[nn.Module]) -> dict[str, nn.Module]:
    """Each model under its variable's name, or else its class's."""
    known = variables()
    found: dict[str, nn.Module] = {}
    for model in models:
        found[unique(known.get(id(model)) or type(model).__name__, found)] = model
    return found


def unique(name: str, taken: Iterable[str]) -> str:
    used = set(taken)
    choices = (name, *(f"{name}_{number}" for number in range(2, len(used) + 2)))
    return next(choice for choice in choices if choice not in used)


def in_order(models: Iterable[nn.Module], weights: list[torch.Tensor]) -> Iterator[nn.Module]:
    """The models that own any of the weights, in an order that every run agrees on."""
    position = {id(weight): index for index, weight in reversed(list(enumerate(weights)))}
    owners = [
        (min(position.get(id(weight), len(weights)) for weight in model.parameters()), model)
        for model in models
    ]
    owners.sort(key=lambda pair: pair[0])
    return (model for first, model in owners if first < len(weights))


def is_pretrained(model: nn.Module) -> bool:
    """Whether it is a Hugging Face model, with save_pretrained and from_pretrained."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return base is not None and isinstance(model, base)


def config_of(model: nn.Module) -> Any:
    """The Hugging Face configuration of the model, or of one inside it."""
    return next((part.config for part in model.modules() if is_pretrained(part)), None)


def tokenizer() -> Any:
    module = sys.modules.get("transformers.tokenization_utils_base")
    return next(iter(instances(module.PreTrainedTokenizerBase)), None) if module else None
