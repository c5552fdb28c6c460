"""`Job`: a training run described by a few callables instead of a script."""

import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any

from trainprobe.errors import UsageError

# For each callable: the arguments that it is called with, and an example.
_CALLS = {
    "model": ((), "lambda: MyModel()"),
    "batch": (("n",), "lambda n: (torch.randn(n, 3, 224, 224), torch.randint(10, (n,)))"),
    "loss": (("model", "batch"), "lambda model, batch: F.mse_loss(model(batch[0]), batch[1])"),
    "optimizer": (("params",), "lambda params: torch.optim.AdamW(params, lr=1e-4)"),
    "save": (("state", "path"), "lambda state, path: torch.save(state.model.state_dict(), path)"),
    "load": (("state", "path"), "lambda state, path: state.model.load_state_dict(...)"),
    "tokenizer": ((), "lambda: AutoTokenizer.from_pretrained(...)"),
}


@dataclass(frozen=True)
class Job:
    """What to train. trainprobe's own loop runs it, and moves everything to the device.

    Args:
        model: `model()` builds the `nn.Module`, on the CPU.
        batch: `batch(n)` makes `n` samples: CPU tensors in any nesting of tuples, lists and dicts.
            As `batch(n, objects=20)` it also gets `--objects`, the most that one image holds.
        loss: `loss(model, batch)` runs the model and returns the loss, or a dict of losses to add
            up. By default a dict batch gives `model(**batch).loss`, `(x, y)` gives cross entropy
            for integer `y` and mean squared error otherwise, and a lone tensor gives the mean of
            the outputs.
        optimizer: `optimizer(params)` builds the optimizer. By default, AdamW.
        save: `save(state, path)` writes your own checkpoint of `state.model`, `state.optimizer`,
            `state.scaler`, `state.updates` and the random state, for `check` to test.
        load: `load(state, path)` restores that checkpoint into `state`.
        samples: The size of the data set.
        tokenizer: `tokenizer()` loads the tokenizer, for `check` to try awkward text.
    """

    model: Callable[[], Any]
    batch: Callable[[int], Any]
    loss: Callable[[Any, Any], Any] | None = None
    optimizer: Callable[[Any], Any] | None = None
    _: KW_ONLY
    save: Callable[[Any, str], Any] | None = None
    load: Callable[[Any, str], Any] | None = None
    samples: int | None = None
    tokenizer: Callable[[], Any] | None = None

    def __post_init__(self) -> None:
        for name, (arguments, example) in _CALLS.items():
            value = getattr(self, name)
            if value is None and name not in ("model", "batch"):
                continue
            if fault := _fault(value, len(arguments)):
                raise UsageError(
                    f"Job's {name} is called as {name}({', '.join(arguments)}), but {fault}. "
                    f"For example: {name}={example}"
                )
        if (self.save is None) != (self.load is None):
            raise UsageError("Job's save and load go together. Give both, or neither.")
        size: Any = self.samples
        if size is not None and (not isinstance(size, Integral) or size < 1):
            raise UsageError(f"Job's samples is the size of the data set, not {self.samples!r}.")


def _fault(value: Any, count: int) -> str | None:
    """Why `value` cannot be called with `count` arguments, if it cannot."""
    # Modules and tokenizers are callable, but calling one does not do what the field means.
    instance = not isinstance(value, type) and any(
        hasattr(value, method) for method in ("state_dict", "tokenize")
    )
    if instance or not callable(value):
        return f"it is a {type(value).__name__} object, not a function"
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):  # some built-ins have none
        return None
    try:
        signature.bind(*range(count))
    except TypeError:
        return f"it takes ({', '.join(signature.parameters)})"
    return None
