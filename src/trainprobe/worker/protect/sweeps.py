"""A Weights & Biases sweep without its server: one run, with the largest of each setting."""

import functools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from trainprobe.worker.protect.patching import rebind

_ID = "not-registered"


def keep_local(wandb: ModuleType) -> None:
    chosen: dict[str, Any] = {}
    init: Any = getattr(wandb, "init", None)

    def sweep(sweep: Any, *args: Any, **options: Any) -> str:
        chosen.update(_largest(sweep() if callable(sweep) else sweep))
        return _ID

    def agent(
        sweep_id: str, function: Callable[[], object] | None = None, *a: Any, **k: Any
    ) -> None:
        if function is not None:
            function()

    def start(*args: Any, **options: Any) -> Any:
        run = init(*args, **options)
        if chosen:
            run.config.update(chosen, allow_val_change=True)
        return run

    pairs = []
    for name, function in (("sweep", sweep), ("agent", agent), ("init", start)):
        if original := getattr(wandb, name, None):
            pairs.append((original, functools.wraps(original)(function)))  # type: ignore[arg-type]
    rebind(pairs)


def _largest(space: Mapping[str, Any]) -> Any:
    if "parameters" in space:
        return {name: _largest(each) for name, each in space["parameters"].items()}
    if values := space.get("values"):
        return max(values) if all(type(each) in (int, float) for each in values) else values[0]
    return space.get("value", space.get("max", space.get("mu")))
