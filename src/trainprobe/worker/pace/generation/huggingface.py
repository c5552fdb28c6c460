"""transformers' generate(): no sequence ends early, and its own loop passes over tokens too."""

import functools
import inspect
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from trainprobe.gpu.decoding import tokens
from trainprobe.gpu.decoding.state import PLAIN
from trainprobe.gpu.device import values
from trainprobe.gpu.device.card import card
from trainprobe.gpu.replay import debts
from trainprobe.gpu.replay.memo import context
from trainprobe.gpu.replay.work import Work
from trainprobe.worker.observe.watcher import Watcher
from trainprobe.worker.pace.generation.decoding import ASSUMPTION, Decoder

_UPDATE = "_update_model_kwargs_for_generation"
_EXTENDED = {"attention_mask", "decoder_attention_mask", "position_ids", "cache_position"}
_SMALL = 1 << 20  # bytes left behind, which are the sequences themselves
_LAST_TOKENS = 2  # go one by one, so that the peak at the full length is exact


class Generate:
    def __init__(self, watcher: Watcher, decoder: Decoder) -> None:
        self._watcher, self._decoder = watcher, decoder
        self._known: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()
        self._may_pass = False  # nothing in the loop keeps something for each token

    def patch(self, generation: Any) -> None:
        mixin, replace = generation.GenerationMixin, self._watcher.hooks.replace
        replace(mixin, "generate", self._generate)
        replace(generation.StoppingCriteriaList, "__call__", self._is_over)
        if "num_new_tokens" in inspect.signature(getattr(mixin, _UPDATE)).parameters:
            replace(mixin, "_sample", functools.partial(self._sample, mixin))
            replace(mixin, _UPDATE, self._update)
        if hasattr(mixin, "_assisted_decoding"):
            replace(mixin, "_assisted_decoding", self._assisted)
        if hasattr(mixin, "_gather_beams"):
            mixin._gather_beams = staticmethod(_unknown(mixin._gather_beams))
            unfinished = _until_the_length(mixin._beam_search_has_unfinished_sequences)
            mixin._beam_search_has_unfinished_sequences = staticmethod(unfinished)

    def _generate(self, generate: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if model.device.type == "cpu":
            return generate(model, *args, **kwargs)
        if self._watcher.pacer.is_held:  # an assistant's, inside another
            return _filled(generate(model, *args, **kwargs), model, args, kwargs)
        card.assume(ASSUMPTION)
        known, key = self._known.setdefault(model, {}), _signature(model, args, kwargs)
        if key in known and self._is_still_true(known[key][0]):
            output = self._repeat(model, *known[key])
        else:
            before = card.ledger.held
            output, work = self._in_full(lambda: generate(model, *args, **kwargs))
            if key and work.calls and _is_ids(output) and card.ledger.held - before < _SMALL:
                known[key] = work, output.shape
        return _filled(output, model, args, kwargs)

    def _in_full(self, generate: Callable[[], Any]) -> tuple[Any, Work]:
        pacer, guesses = self._watcher.pacer, set(card.guesses)
        pacer.is_held = True  # it has an end, and its peak is there
        try:
            return self._decoder.measure(generate)
        finally:
            pacer.is_held = False
            for guess in card.guesses.keys() - guesses:
                if guess.operator.startswith("Tensor."):  # a choice that the assumption settles
                    del card.guesses[guess]

    def _is_still_true(self, work: Work) -> bool:
        debts.refresh()
        ledger = card.ledger
        is_fuller = ledger.held + ledger.owed > work.level + ledger.leeway()
        return self._watcher.may_replay() and not is_fuller

    def _repeat(self, model: Any, work: Work, shape: torch.Size) -> torch.Tensor:
        self._watcher.hooks.emit("called", model, (), {}, False)
        work.skip()
        self._watcher.activity.replayed += 1
        self._watcher.hooks.emit("finished", model)
        return torch.empty(shape, dtype=torch.int64, device=card.device)

    def _sample(self, mixin: type, sample: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        config = kwargs.get("generation_config")
        kept = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")
        keeps = kwargs.get("streamer") or any(getattr(config, name, True) for name in kept)
        is_stock = getattr(type(model), _UPDATE) is getattr(mixin, _UPDATE)
        self._may_pass = is_stock and not keeps and not kwargs.get("synced_gpus")
        try:
            return sample(model, *args, **kwargs)
        finally:
            self._may_pass, self._decoder.room, self._decoder.passed = False, 0, 0

    def _assisted(self, decode: Any, *args: Any, **kwargs: Any) -> Any:
        card.assume("In assisted generation, every drafted token is taken to be accepted.")
        self._decoder.is_drafting = True
        try:
            return decode(*args, **kwargs)
        finally:
            self._decoder.is_drafting = False

    def _update(self, update: Any, model: Any, outputs: Any, inputs: Any, **options: Any) -> Any:
        if self._decoder.passed:
            options["num_new_tokens"] = self._decoder.passed + 1
        before = {name: getattr(value, "shape", None) for name, value in inputs.items()}
        inputs = update(model, outputs, inputs, **options)
        shapes = ((name, getattr(value, "shape", None)) for name, value in inputs.items())
        self._may_pass &= all(name in _EXTENDED or s == before.get(name) for name, s in shapes)
        return inputs

    def _is_over(self, check: Any, criteria: Any, ids: Any, *args: Any, **kwargs: Any) -> Any:
        if ids.is_cpu or criteria.max_length is None:
            return check(criteria, ids, *args, **kwargs)
        decoder = self._decoder
        if decoder.passed:
            ids.set_(ids.new_empty(len(ids), ids.shape[1] + decoder.passed))
        left = criteria.max_length - ids.shape[1] - 1 - _LAST_TOKENS
        decoder.room, decoder.passed = max(left, 0) * self._may_pass, 0
        values.forget(ids)  # or reading it would compute every choice so far
        lengths = type(criteria)(each for each in criteria if hasattr(each, "max_length"))
        return check(lengths, ids, *args, **kwargs)


def _filled(output: Any, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if _is_ids(sequences := getattr(output, "sequences", output)):
        given = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs"))
        prompt = None if model.config.is_encoder_decoder else next(filter(_is_ids, given), None)
        config = getattr(model.config, "get_text_config", lambda: model.config)()
        tokens.fill(sequences, prompt, config.vocab_size)
    return output


def _signature(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """All that a generation's memory depends on. None if it is given objects that it may call."""
    parts: list[Any] = [context(), model.training, repr(vars(model.generation_config)), *kwargs]
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor):  # a mask without padding is not built
            is_mask = values.is_exact(value) and value is kwargs.get("attention_mask")
            parts.append((value.shape, value.dtype, is_mask and bool(values.read(value)[0].all())))
        elif type(value) in (int, *PLAIN) or type(value) is type(model.generation_config):
            parts.append(repr(getattr(value, "__dict__", value)))
        else:
            return None
    return tuple(parts)


def _is_ids(value: Any) -> bool:
    is_tensor = isinstance(value, torch.Tensor) and not value.is_cpu
    return is_tensor and value.dim() == 2 and not value.is_floating_point()


def _unknown(gather: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def gathering(*args: Any, **kwargs: Any) -> torch.Tensor:
        if not (found := gather(*args, **kwargs)).is_cpu:
            values.forget(found)
        return found

    return gathering


def _until_the_length(check: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(check)

    def checking(*args: Any, **kwargs: Any) -> Any:
        stopped = signature.bind(*args, **kwargs).arguments["next_token_hits_stopping_criteria"]
        return check(*args, **kwargs) if stopped.is_cpu else ~stopped.all()

    return checking
