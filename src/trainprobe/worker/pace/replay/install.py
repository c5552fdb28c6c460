"""Connects replay to the hooks."""

from typing import NoReturn

import torch
from torch import nn

from trainprobe.gpu.device.card import card
from trainprobe.gpu.replay.gradients import Engine
from trainprobe.gpu.replay.passes import Passes, hooking
from trainprobe.worker.hooks.listener import Listener
from trainprobe.worker.observe.watcher import Watcher
from trainprobe.worker.pace.replay.modules import Modules
from trainprobe.worker.pace.replay.updates import Updates


def install(watcher: Watcher) -> None:
    def surprised() -> NoReturn:
        watcher.activity.is_surprised = True
        watcher.pacer.stop("a call that had been skipped was needed after all")

    def selected() -> None:
        watcher.values_used += 1

    card.on_selection = selected
    hooks, engine = watcher.hooks, Engine(surprised)
    modules, updates = Modules(watcher, engine), Updates(watcher, engine)

    class Following(Listener):
        def moved(self, model: nn.Module) -> None:
            modules.moved(model)

        def backward_began(self, loss: torch.Tensor | None) -> None:
            engine.begin()

        def backward_ended(self) -> None:
            engine.end(whole=True)

        def backward_failed(self) -> None:
            engine.end(whole=False)

    hooks.listen(Following())
    hooks.run_module, hooks.run_step = modules.run, updates.step
    hooks.run_backward = Passes(engine).run
    for name in ("register_hook", "retain_grad"):
        hooks.replace(torch.Tensor, name, hooking)
    hooks.replace(nn.Module, "__setattr__", modules.set_attribute)
    for name in ("__delattr__", "add_module", "register_parameter", "register_buffer"):
        hooks.replace(nn.Module, name, modules.restructure)
    for kind in (nn.ModuleList, nn.Sequential):
        hooks.replace(kind, "insert", modules.restructure)
    hooks.replace(torch.amp.GradScaler, "_unscale_grads_", updates.unscale)
    for owner in (nn.utils, nn.utils.clip_grad):
        hooks.replace(owner, "clip_grad_norm_", updates.clip)
        hooks.replace(owner, "clip_grad_value_", updates.clip)
