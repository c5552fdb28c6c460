"""Finds the model calls that decode one token each, in any loop, and skips most of them."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trainprobe.gpu.decoding import outgrown, step, tokens
from trainprobe.gpu.decoding.trend import Trend, trend_of
from trainprobe.gpu.device.card import card
from trainprobe.gpu.replay import debts
from trainprobe.gpu.replay.memo import is_plain
from trainprobe.gpu.replay.work import Work
from trainprobe.records.activity import Decoding
from trainprobe.worker.nesting import first_tensor
from trainprobe.worker.observe.watcher import Watcher

ASSUMPTION = "Every generated sequence is taken to run to its full length."

_FRUITLESS = 24  # steps in a row that give no trend, after which a model is left alone
_LEAST_GAP = 64  # tokens between those that run in full, or else an eighth of the length

Mark = tuple[list[int], int]  # a place in the sequence of operators


def _mark() -> Mark:
    return card.sequence, len(card.sequence)


def _since(mark: Mark) -> list[int]:
    sequence, start = mark
    return sequence[start:] + ([] if sequence is card.sequence else card.sequence)


class _Run:
    """One model's calls since a prompt."""

    def __init__(self, began: Mark) -> None:
        self.began = began
        self.called = self.returned = _mark()  # the latest call
        self.shape: Any = None  # of the latest call's tokens
        self.record: Decoding | None = None
        self.steps: list[step.Step] = []
        self.trend: Trend | None = None
        self.skipped = self.fruitless = 0

    def until_due(self, trend: Trend) -> int:
        """How many tokens may be skipped before the next that runs in full."""
        length = max(trend.lengths(), default=self.record.tokens if self.record else 0)
        return min(max(_LEAST_GAP, length // 8) - self.skipped, trend.until_limit())


class Decoder:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._inner = watcher, watcher.hooks.run_module
        self._runs: weakref.WeakKeyDictionary[nn.Module, _Run] = weakref.WeakKeyDictionary()
        self._prompted: Mark | None = None
        self._is_measuring, self._high = False, 0
        self.is_drafting = False  # one model checks several of another's tokens at a time
        self.room = 0  # tokens that the loop is willing to pass over, after the next
        self.passed = 0  # and those that the latest call did

    def measure(self, generate: Callable[[], Any]) -> tuple[Any, Work]:
        """Run a whole generation, with its prompt in full."""
        self._runs.clear()
        debts.settle()
        level = card.ledger.high = self._high = card.ledger.held
        self._prompted, self._is_measuring = _mark(), True
        try:
            output = generate()
        finally:
            self._prompted, self._is_measuring = None, False
        records = [run.record for run in self._runs.values() if run.record]
        calls = tuple(call for each in records for call in (*each.prefill, *each.calls))
        return output, Work(calls, level, max(self._high, card.ledger.high) - level)

    def run(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        watcher = self._watcher
        is_model = len(watcher.places.calls.names) == 1 and watcher.is_model_on_device
        if not is_model or torch.is_grad_enabled() or watcher.hooks.in_backward:
            return self._inner(call, module, args, kwargs)
        if self.is_drafting:  # on noise they would never agree, and each draft would be in vain
            return _steered(self._in_full(lambda: call(module, *args, **kwargs)), exact=True)
        run, shape = self._runs.get(module), _tokens_in(args, kwargs)
        if run is None or not _follows(run.shape, shape):
            run = self._runs[module] = _Run(self._prompted or _mark())
        before, run.shape = run.shape, shape
        if before is None or run.fruitless > _FRUITLESS or not watcher.may_replay():
            run.called = _mark()
            if self._is_measuring:
                return self._in_full(lambda: call(module, *args, **kwargs))
            return self._inner(call, module, args, kwargs)
        self._prompted = None
        self._count(run)
        output = self._step(run, [args, kwargs, module], lambda: call(module, *args, **kwargs))
        output = _steered(output) if run.trend else output
        run.returned = _mark()
        return output

    def _step(self, run: _Run, roots: list[Any], call: Callable[[], Any]) -> Any:
        trend = run.trend if run.trend and run.trend.expects(roots) else None
        if trend and (free := run.until_due(trend)) > 0:
            return self._skip(run, trend, roots, min(free, trend.stride(), self.room + 1))
        output, found = self._in_full(lambda: step.record(roots, call))
        run.skipped = 0
        if not (trend and found and trend.foresaw(found)):
            run.steps = [*run.steps[-2:], found] if found else []
            run.trend = trend_of(run.steps) if len(run.steps) == 3 else None
            run.fruitless = 0 if run.trend else run.fruitless + 1
            if run.trend:
                run.steps = []
                self._keep(run)
        return output

    def _in_full(self, call: Callable[[], Any]) -> Any:
        """Replay keeps out of it, and so leaves the ledger's highest level alone."""
        self._high = max(self._high, card.ledger.high)
        replays, self._watcher.replays = self._watcher.replays, False
        try:
            return call()
        finally:
            self._watcher.replays = replays

    def _skip(self, run: _Run, trend: Trend, roots: list[Any], count: int) -> Any:
        run.skipped, self.passed = run.skipped + count, count - 1
        if self.passed and run.record:
            run.record.tokens += self.passed
            self._watcher.activity.forwards += self.passed
            token = Work((*_since(run.returned), *trend.work.calls), 0, 0)
            card.sequence.append(token.index(self.passed))
        return trend.skip(roots, count)

    def _count(self, run: _Run) -> None:
        """Note the operators since the call before, which choosing the token is among."""
        if run.record is None:
            run.record = Decoding(run.shape[0], _since(run.began))
        else:
            run.record.calls += _since(run.called)
            run.record.tokens += 1
        run.called = _mark()

    def _keep(self, run: _Run) -> None:
        """Only now is it sure that the calls are those of generation. The longest is reported."""
        card.assume(ASSUMPTION)
        outgrown.release_when_full()
        kept = self._watcher.activity.decodings
        if run.record is not None and not any(each is run.record for each in kept):
            kept[:] = [
                *sorted(kept, key=lambda each: each.sequences * each.tokens)[-1:],
                run.record,
            ]


def _steered(output: Any, exact: bool = False) -> Any:
    """`exact` is for a choice that a stated assumption settles, and so is no guess."""
    if (logits := first_tensor(output)) is not None and is_plain(logits):
        tokens.steer(logits, exact)
    return output


def _tokens_in(args: Any, kwargs: Any) -> Any:
    """The batch and length of the call's tokens, or of their embeddings."""
    named = (kwargs.get(name) for name in ("decoder_input_ids", "input_ids", "inputs_embeds"))
    tensor = next((each for each in (*named, *args, *kwargs.values()) if _is_rows(each)), None)
    return None if tensor is None else tuple(tensor.shape[:2])


def _is_rows(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_nested and 2 <= value.dim() <= 3


def _follows(before: Any, now: Any) -> bool:
    """One token with a cache, or all of them so far without one."""
    return bool(before and now) and now[1] in (1, before[1] + 1)
