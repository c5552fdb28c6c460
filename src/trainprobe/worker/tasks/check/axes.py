"""Which axes of a model's inputs can change, and inputs at other sizes."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from trainprobe.errors import UsageError
from trainprobe.worker.jobs.hf_tasks import positions_after_padding
from trainprobe.worker.tasks.check.census import config_of
from trainprobe.worker.tasks.check.subjects import Shapes

Inputs = dict[str, torch.Tensor]
Place = tuple[str, int]  # an input's name, and one of its dimensions

LONGEST_TRIED = 2048  # tokens; attention over more takes minutes on a CPU
_TOKEN_TYPES = (torch.int64, torch.int32)


@dataclass(frozen=True)
class Axis:
    """Dimensions that change together."""

    name: str
    places: tuple[Place, ...]
    promised: bool  # the batch, or named by the user: not being dynamic is then a fault
    is_tokens: bool = False

    def size_in(self, inputs: Inputs) -> int:
        name, dim = self.places[0]
        return inputs[name].shape[dim]

    def resized(self, inputs: Inputs, size: int) -> Inputs:
        """Cut, or repeated, so that every value is one that the model has been given."""
        inputs = dict(inputs)
        for name, dim in self.places:
            tensor = inputs[name]
            index = torch.arange(size, device=tensor.device) % tensor.shape[dim]
            inputs[name] = tensor.index_select(dim, index)
        return inputs

    def __str__(self) -> str:
        return f"{self.name} ({', '.join(f'{name}:{dim}' for name, dim in self.places)})"


class Sizes:
    """The size of every dimension in each call. Dimensions that always agree may be one axis."""

    def __init__(self, inputs: Inputs, seen: list[Shapes]) -> None:
        self._inputs = inputs
        self._of: dict[Place, tuple[int, ...]] = {}
        ranks = {name: tensor.dim() for name, tensor in inputs.items()}
        names = [name for name in inputs if seen and name in seen[0]]
        alike = [s for s in seen if all(len(s.get(name, ())) == ranks[name] for name in names)]
        for name, tensor in inputs.items():
            for dim, size in enumerate(tensor.shape):
                later = (shapes[name][dim] if name in names else size for shapes in alike)
                self._of[name, dim] = (size, *later)

    def batch_choices(self) -> Iterator[Axis]:
        """Readings of which dimensions are the batch, the likeliest first."""
        if not self._of:
            return
        first = next(iter(self._of))
        agreeing = [place for place, sizes in self._of.items() if sizes == self._of[first]]
        leading = [place for place in agreeing if place[1] == 0]
        one_each = [p for p in agreeing if p == next(q for q in agreeing if q[0] == p[0])]
        every = [place for place in agreeing if place == first or place[0] != first[0]]
        rows = [place for place in leading if self._inputs[place[0]].dim() > 1]
        for places in dict.fromkeys(map(tuple, (one_each, leading, every, rows, [first]))):
            if places:
                yield Axis("batch", places, promised=True)

    def others(self, batch: Axis, named: tuple[Place, ...]) -> list[Axis]:
        """Axes that the user named, that hold tokens, or that were seen to vary."""
        taken = set(batch.places)
        wanted = [self._resolve(place) for place in named]
        tokens = [(name, 1) for name, tensor in self._inputs.items() if holds_tokens(tensor)]
        varying = [place for place, sizes in self._of.items() if len(set(sizes)) > 1]
        axes: list[Axis] = []
        for place in (*wanted, *tokens, *varying):
            if place in taken:
                continue
            partners = [other for other in self._partners(place) if other not in taken]
            if place[0].startswith("decoder_") or place in tokens:  # two texts, two lengths
                side = place[0].startswith("decoder_")
                partners = [other for other in partners if other[0].startswith("decoder_") == side]
            is_tokens = any(each in tokens for each in (place, *partners))
            first = is_tokens and not any(axis.is_tokens for axis in axes)
            name = "length" if first else f"{place[0].replace('.', '_')}_{place[1]}"
            axes.append(Axis(name, (place, *partners), place in wanted, is_tokens))
            taken.update(axes[-1].places)
        return axes

    def _partners(self, place: Place) -> list[Place]:
        """Dimensions of other inputs that agree with this one: a square image has two axes."""
        sizes, rank = self._of[place], self._inputs[place[0]].dim()
        found = [p for p, other in self._of.items() if other == sizes and p[0] != place[0]]
        if len(set(sizes)) > 1 and rank <= 3:
            return found
        return [(name, dim) for name, dim in found if "mask" in name or dim == place[1]]

    def _resolve(self, place: Place) -> Place:
        name, dim = place[0] or next(iter(self._inputs)), place[1]
        rank = self._inputs[name].dim() if name in self._inputs else 0
        if not -rank <= dim < rank:
            shapes = ", ".join(f"{key} {list(t.shape)}" for key, t in self._inputs.items())
            raise UsageError(f"--dynamic {name}:{dim} is no axis of the inputs: {shapes}.")
        return name, dim % rank


def holds_tokens(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 2 and tensor.dtype in _TOKEN_TYPES


def configured_length(model: nn.Module) -> int | None:
    """The most tokens that a Hugging Face configuration allows."""
    config = config_of(model)
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) if config else None
    if not isinstance(limit, int) or limit <= 0:
        return None
    return positions_after_padding(model) or limit
