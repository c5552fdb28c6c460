"""Inputs that are chosen to break an exported model."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from trainprobe.worker.tasks.check.axes import LONGEST_TRIED, Axis, Inputs, configured_length
from trainprobe.worker.tasks.check.census import config_of

Case = tuple[str, Inputs]

TEXTS = {
    "empty text": "",
    "short text": "Hi",
    "emoji and accents": "Zoë paid 5 € at the café in São Paulo 🙂👍🏽 naïve 東京",
}
_UNLIMITED = 512  # tokens for over-long text, where the model has no limit
_PADDING_IS_TRUE = "padding_mask"  # as torch.nn's attention layers spell it


def longest_accepted(
    model: nn.Module, axis: Axis, inputs: Inputs, accepts: Callable[[Inputs], bool]
) -> int | None:
    """The model's maximum length: from its configuration, or else the last one that runs."""
    if configured := configured_length(model):
        return configured
    good = axis.size_in(inputs)
    # A limit comes from a table of positions, so only the sizes of its tensors can be one.
    tables = (*model.parameters(), *model.buffers())
    sizes = sorted({size for table in tables for size in table.shape if size <= LONGEST_TRIED})
    bad = max([*sizes, good]) + 1
    if accepts(axis.resized(inputs, bad)):
        return None
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if accepts(axis.resized(inputs, middle)) else (good, middle)
    return good


def shape_cases(
    example: Inputs,
    trained: Inputs,
    axes: list[Axis],
    longest: int | None,
    accepts: Callable[[Inputs], bool],
) -> Iterator[Case]:
    """Each axis in turn, and then all at once."""
    together = example
    for axis in axes:
        size = max(axis.size_in(trained), axis.size_in(example))
        limit = min(longest, LONGEST_TRIED) if axis.is_tokens and longest else None
        # Odd sizes expose rounding, but a strided model may take only multiples.
        tried = {axis.size_in(example), limit}
        for wanted in ([1, size // 2], [size - 1], [2 * size + 1, 2 * size, size + 1]):
            sizes = [s for s in wanted if 0 < s <= (limit or s) and s not in tried]
            changed = next((s for s in sizes if accepts(axis.resized(example, s))), None)
            if changed is not None:
                tried.add(changed)
                yield f"{axis.name} {changed}", axis.resized(example, changed)
                together = axis.resized(together, changed if changed < size else size + 1)
        if limit:
            yield f"{'maximum ' * (limit == longest)}length {limit}", axis.resized(example, limit)
    if len(axes) > 1 and accepts(together):
        yield "every axis at once", together


def value_cases(example: Inputs, model: nn.Module, axes: list[Axis]) -> Iterator[Case]:
    """Other values in the example's shapes, for branches that the exporter saw one side of."""
    floats = [name for name, t in example.items() if t.is_floating_point() and "mask" not in name]
    if floats:
        yield "inputs negated", example | {name: -example[name] for name in floats}
    masks = [name for name, tensor in example.items() if "mask" in name and tensor.dim() == 2]
    length = next((axis for axis in axes if axis.is_tokens), None)
    ids = length.places[0][0] if length else None
    if masks:
        filled = {n: torch.full_like(example[n], _PADDING_IS_TRUE not in n) for n in masks}
        example = example | filled
        yield "no padding", example
    fills = {name: int(_PADDING_IS_TRUE in name) for name in masks}
    fills |= {ids: _padding_id(model)} if ids else {}
    if fills:
        yield "padded batch", example | {n: _padded(example[n], fill) for n, fill in fills.items()}


def text_cases(
    tokenizer: Any, example: Inputs, longest: int | None, own: tuple[str, ...]
) -> Iterator[Case]:
    limit = min(longest or _UNLIMITED, LONGEST_TRIED)
    texts = {name: [text] for name, text in TEXTS.items()}
    texts["over-long text"] = ["Seven words make up this short sentence. " * (limit // 4)]
    texts |= {f"--text {text[:30]!r}": [text] for text in own}
    if getattr(tokenizer, "pad_token_id", None) is not None:
        texts["texts padded together"] = [*TEXTS.values(), *own]
    for name, batch in texts.items():
        encoded = tokenizer(batch, padding=len(batch) > 1, truncation=True, max_length=limit)
        ids = torch.tensor(encoded["input_ids"], dtype=torch.int64)
        inputs = {}
        for index, (key, like) in enumerate(example.items()):
            if key in encoded or index == 0:
                inputs[key] = torch.tensor(encoded.get(key, encoded["input_ids"])).to(like.dtype)
            elif "mask" in key and "attention_mask" in encoded and "decoder" not in key:
                mask = torch.tensor(encoded["attention_mask"]) == (_PADDING_IS_TRUE not in key)
                inputs[key] = mask.to(like.dtype)
            elif key == "token_type_ids":
                inputs[key] = torch.zeros_like(ids)
            else:
                inputs[key] = like[:1].expand(len(ids), *like.shape[1:]) if like.dim() else like
        yield name, inputs


def _padded(tensor: torch.Tensor, fill: int) -> torch.Tensor:
    """The last row keeps its first half."""
    tensor = tensor.clone()
    tensor[-1, (tensor.shape[1] + 1) // 2 :] = fill
    return tensor


def _padding_id(model: nn.Module) -> int:
    tables = (part for part in model.modules() if isinstance(part, nn.Embedding))
    own = next((table.padding_idx for table in tables if table.padding_idx is not None), None)
    return own or getattr(config_of(model), "pad_token_id", None) or 0
