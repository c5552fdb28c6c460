"""What transformers does with a model that is too large for the card under device_map="auto".

It allocates nothing that could fail. It refuses a quantised model, and offloads any other.
"""

import functools
from typing import Any

from trainprobe.gpu.device.card import card
from trainprobe.when_imported import when_imported

_REFUSAL = "dispatched on the CPU or the disk"
_REFUSED = (
    "transformers refuses to load this quantised model, because its device map finds too little "
    'room on the card. It keeps up to a fifth of the card free, unless device_map is {"": 0}.'
)
_OFFLOADED = (
    "The device map leaves part of the model on the CPU or the disk, so the figures are not those "
    "of the whole model on the card. That part is copied in for every call, and cannot be trained."
)


def install() -> None:
    when_imported("transformers.modeling_utils", _follow)


def _follow(modeling: Any) -> None:
    if (infer := getattr(modeling, "_get_device_map", None)) is None:  # before transformers 4.50
        return

    @functools.wraps(infer)
    def inferring(model: Any, asked: Any, max_memory: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            found = infer(model, asked, max_memory, *args, **kwargs)
        except ValueError as error:
            if _REFUSAL not in str(error) or max_memory or card.is_several:
                raise
            card.warn(_REFUSED)
            if card.ledger.allocator.capacity is None:  # the run that learns how much it needs
                return {"": card.device.index}
            card.ledger.on_failure(0)
            raise
        if isinstance(asked, str) and set(map(str, found.values())) & {"cpu", "disk"}:
            card.warn(_OFFLOADED)
        return found

    modeling._get_device_map = inferring
