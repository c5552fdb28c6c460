"""What --keep saves beside the checkpoint and the ONNX file."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from trainprobe.worker.nesting import mapped
from trainprobe.worker.tasks.check import census
from trainprobe.worker.tasks.check.histories import Histories
from trainprobe.worker.tasks.check.session import random_state


def training_state(histories: Histories, kind: str) -> dict[str, Any]:
    """All that continuing from the kept weights takes, apart from the position in the data."""
    optimizers = [each for each in histories.optimizers if "param_groups" in vars(each)]
    scalers = [each for each in census.instances(torch.amp.GradScaler) if each.is_enabled()]
    return {
        "version": 1,
        "updates": histories.updates,
        "optimizers": [mapped(torch.Tensor.cpu, each.state_dict()) for each in optimizers],
        "schedulers": [each.state_dict() for each in census.instances(LRScheduler)],
        "scalers": [each.state_dict() for each in scalers],
        "random": random_state(kind),
    }


def save_labels_and_tokenizer(model: nn.Module, tokenizer: Any, folder: Path) -> None:
    if hasattr(tokenizer, "save_pretrained"):
        tokenizer.save_pretrained(folder / "tokenizer")
    if labels := getattr(census.config_of(model), "id2label", None):
        text = json.dumps({"id2label": labels}, indent=2, ensure_ascii=False)
        (folder / "labels.json").write_text(text + "\n", encoding="utf-8")
