"""Holds labels and token ids to what their loss or embedding takes, and inputs to being finite.

A virtual GPU that computes no values would not notice, and a real one would not say which it was.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from trainprobe.worker.hooks.listener import Listener
from trainprobe.worker.nesting import tensors_in
from trainprobe.worker.observe.watcher import Watcher
from trainprobe.worker.tasks.check.whole_run.loaders import Loaders

_TESTS = ("isnan", "isinf", "isfinite", "nan_to_num", "nan_to_num_", "nanmean", "nansum")
_REGRESSIONS = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
_CLEAN = 3  # calls, after which a value that is not finite is no part of the design
_FAR = 0.5  # outside 0 to 1, for a target that torch takes without complaint


class Limits(Listener):
    def __init__(self, watcher: Watcher, loaders: Loaders) -> None:
        self.faults: dict[object, str] = {}
        self.flaws: dict[object, str] = {}
        self.handles_flaws = False  # the program looks for values that are not finite
        self.has_raised = False
        self.batches = 0
        self.is_new = False  # the model's input holds an integer beyond all that it has run with
        self._watcher, self._loaders = watcher, loaders
        self._ranges: dict[object, tuple[float, float]] = {}
        self._labels: dict[tuple[int, int], tuple[int, int]] = {}  # by classes and ignored label
        self._clean: dict[object, int] = {}
        self._values: Callable[[torch.Tensor], torch.Tensor | None] = torch.Tensor.detach
        if watcher.device.is_simulated:
            from trainprobe.gpu.device.peeking import peek

            self._values = peek

    def install(self) -> None:
        for name in ("cross_entropy", "nll_loss"):
            self._guard(name, self._classes)
        for name in ("embedding", "embedding_bag"):
            self._guard(name, self._rows)
        for name in ("binary_cross_entropy", "binary_cross_entropy_with_logits"):
            self._guard(name, self._share)
        for name in _REGRESSIONS:
            self._guard(name, self._number)
        self._guard("one_hot", self._hot)
        for owner in (torch, torch.Tensor):
            for name in _TESTS:
                self._guard(name, self._tested, owner)

    def called(self, model: nn.Module, args: Any, kwargs: Any, with_gradients: bool) -> None:
        self.is_new = bool(self._loaders.fed)
        if next(model.parameters(), None) is None:
            return
        self.batches += 1
        for position, tensor in enumerate(tensors_in((args, kwargs))):
            key = id(model), position
            if tensor.is_floating_point():
                self._finite(key, tensor, f"The input of {type(model).__name__}")
            elif (ends := self._ends(tensor)) is not None:
                low, high = self._ranges.get(key, ends)
                self._ranges[key] = min(low, ends[0]), max(high, ends[1])
                self.is_new |= self._ranges[key] != (low, high)

    def finished(self, model: nn.Module) -> None:
        self.is_new = False

    def sentences(self) -> list[str]:
        if self.faults or len(self._labels) != 1:  # of several losses, any may be the field's
            return list(self.faults.values())
        ((loss, labels),) = self._labels.items()
        return self._loaders.unknown_labels(*labels, *loss)

    def _guard(self, name: str, test: Callable[..., Any], owner: Any = functional) -> None:
        hooks, original = self._watcher.hooks, getattr(owner, name)

        def guarded(function: Any, *args: Any, **kwargs: Any) -> Any:
            if error := hooks.quietly(_if_it_binds, test, name, args, kwargs):
                self.has_raised = True
                raise error
            return function(*args, **kwargs)

        hooks.replace(owner, name, guarded)
        getattr(owner, name).__prepare_scriptable__ = lambda: original  # for TorchScript

    def _classes(
        self, name: str, /, input: Any, target: Any, *rest: Any, **options: Any
    ) -> Exception | None:
        if target.is_floating_point():
            self._number(name, input, target)
            return None
        ignored = options.get("ignore_index", rest[2] if len(rest) > 2 else -100)
        classes = input.size(1 if input.dim() > 1 else 0)
        fix = "Mend the label, give the model more outputs, or pass it as ignore_index."
        if input.requires_grad and (ends := self._ends(target)):
            low, high = self._labels.get((classes, ignored), ends)
            self._labels[classes, ignored] = min(low, ends[0]), max(high, ends[1])
        return self._within(name, "label", target, classes, fix, ignored)

    def _rows(self, name: str, /, input: Any, weight: Any, *_: Any, **__: Any) -> Exception | None:
        fix = "Make the embedding as large as the vocabulary, or map the id to a known one."
        return self._within(name, "id", input, weight.size(0), fix)

    def _hot(self, name: str, /, input: Any, num_classes: int = -1) -> Exception | None:
        fix = "Mend the label, or raise num_classes."
        return self._within(name, "label", input, num_classes, fix) if num_classes > 0 else None

    def _share(
        self, name: str, /, input: Any, target: Any, *_: Any, **options: Any
    ) -> Exception | None:
        self._number(name, input, target)
        slack, ends = _FAR * name.endswith("logits"), self._ends(target) or (0, 0)
        value = next((end for end in ends if end < -slack or end > 1 + slack), None)
        is_masked = options.get("reduction") == "none" and slack  # ignored labels are dropped later
        if value is None or is_masked or not math.isfinite(value):
            return None
        self._fault(name, "target", value, "0 to 1", "Scale or mend the targets.")
        return None if slack else RuntimeError("all elements of target should be between 0 and 1")

    def _number(self, name: str, /, input: Any, target: Any, *_: Any, **__: Any) -> None:
        self._finite((name, self._watcher.places.site()), target, f"The target of {name}")

    def _tested(self, name: str, /, input: Any, *_: Any, **__: Any) -> None:
        """A test of a loss or of a model's output says nothing about the data."""
        if not (self.handles_flaws or input.requires_grad) and input.numel() > 1:
            self.handles_flaws = self._values(input) is not None

    def _within(
        self, name: str, noun: str, tensor: Any, size: int, fix: str, ignored: int | None = None
    ) -> Exception | None:
        ends = None if tensor.is_floating_point() else self._ends(tensor)
        if ends is None or (ends[0] >= 0 and ends[1] < size):
            return None
        values = self._values(tensor)
        assert values is not None
        outside = values[(values < 0) | (values.long() >= size)].unique().tolist()
        value = next((each for each in outside if each != ignored), None)
        if value is None:
            return None
        self._fault(name, noun, value, f"0 to {size - 1:,}", fix)
        return IndexError(f"The {noun} {value} is out of bounds for {name}.")

    def _fault(self, name: str, noun: str, value: Any, accepted: str, fix: str) -> None:
        site = self._watcher.places.site()
        holder = self._loaders.holder(value) or f"the batch of {self._watcher.pacer.position()}"
        place = f" at {site}" if site else ""
        sentence = f"The {noun} {value:g} in {holder} is outside the {accepted} that {name} takes"
        self.faults.setdefault((name, site), f"{sentence}{place}. {fix}")

    def _finite(self, key: object, tensor: torch.Tensor, what: str) -> None:
        """Infinities are left alone, since masks are made of them."""
        if tensor.requires_grad or (ends := self._ends(tensor)) is None:
            return
        if not math.isnan(ends[0]):
            self._clean[key] = self._clean.get(key, 0) + 1
        elif self._clean.get(key, 0) >= _CLEAN and not self.flaws:
            where = f"{self._watcher.pacer.position()}, at {self._watcher.places.site()}"
            self.flaws[key] = (
                f"{what} holds NaN in {where}. Drop that sample, or fill in the value."
            )

    def _ends(self, tensor: torch.Tensor) -> tuple[Any, Any] | None:
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if not is_plain or tensor.is_nested or tensor.is_meta or not tensor.numel():
            return None
        if tensor.dtype not in _ORDERED or (values := self._values(tensor)) is None:
            return None
        low, high = torch.aminmax(values)
        return low.item(), high.item()


_ORDERED = {
    torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.uint8, torch.int8,
    torch.int16, torch.int32, torch.int64,
}  # fmt: skip


def _if_it_binds(test: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    """Arguments that make no sense are for torch to complain of."""
    try:
        return test(name, *args, **kwargs)
    except (TypeError, AttributeError, IndexError, RuntimeError):
        return None
