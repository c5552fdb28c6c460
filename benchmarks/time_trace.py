"""Records one steady step of each measured workload on the virtual GPU, into a cache.

    python benchmarks/time_trace.py

time_accuracy.py runs this when it needs to. It takes about ten minutes, and can be resumed.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import sys
from itertools import groupby
from pathlib import Path

import timm
import torch
import transformers
from time_rows import Trace, chosen_rows, save_trace, settings, trace_path
from torch.nn.functional import cross_entropy
from torch.optim.optimizer import register_optimizer_step_post_hook

from trainprobe.gpu.catalogue.cards import find_gpu
from trainprobe.gpu.device.card import card
from trainprobe.records.trial import Target, Trial
from trainprobe.worker.devices.select import prepare

CASES = Path(__file__).resolve().parent / "memory_cases"
GPUS = {"mem-run-estimator": "h100", "fitcheck": "t4"}


class Enough(Exception):
    pass


def since(start: int) -> Trace:
    return Trace.of(card.operators, card.sequence[start:])


def trace_script(row, _):
    """The second step of the script that rebuilds this source's memory figures."""
    ends = []

    def stepped(*_):
        ends.append(len(card.sequence))
        if len(ends) == 2:
            raise Enough

    transformers.T5PreTrainedModel._supports_sdpa = False  # as when it was measured
    register_optimizer_step_post_hook(stepped)
    sys.path.insert(0, str(CASES))
    sys.argv[1:] = [settings(row)]
    with contextlib.suppress(Enough):
        runpy.run_path(str(CASES / f"{row['source'].replace('-', '_')}.py"))
    return since(ends[0])


def build_language_model(row):
    options = json.loads(row["model_args"])
    config = transformers.AutoConfig.for_model(**options["config"])
    return getattr(transformers, options["class"]).from_config(config, attn_implementation="eager")


def trace_language_model(row, model):
    shape = int(row["batch"]), int(row["input_shape"].removeprefix("seq"))
    tokens = torch.zeros(shape, dtype=torch.long, device="cuda")
    trains = row["mode"] == "train"
    _give_gradients(model.train(trains))
    start = len(card.sequence)
    with torch.set_grad_enabled(trains):
        output = model(input_ids=tokens)
        logits = max(filter(torch.is_tensor, output.values()), key=torch.numel)
        if trains:
            scores = logits.flatten(0, -2)  # a classifier has one row for each sequence
            cross_entropy(scores, tokens.flatten()[: len(scores)]).backward()
    return since(start)


def build_classifier(row):
    model = timm.create_model(row["model"])
    millions = sum(p.numel() for p in model.parameters()) / 1e6
    expected = json.loads(row["model_args"] or "{}").get("expect_params_M", millions)
    if abs(millions - expected) > 0.01 + 0.005 * expected:
        raise ValueError(f"timm now builds {millions:.2f}M parameters, not {expected}M")
    for module in model.modules():
        module.was_fused = getattr(module, "fused_attn", None)
    return model


def trace_classifier(row, model):
    trains, old = row["mode"] == "train", row["source"] == "timm" and row["mode"] == "train"
    last = row["memory_format"] == "channels_last"
    layout = torch.channels_last if last else torch.contiguous_format
    model.zero_grad()
    model.train(trains).to(memory_format=layout)
    for module in model.modules():
        if module.was_fused:
            module.fused_attn = not old  # torch 1.12 had no fused attention, and no foreach
    shape = int(row["batch"]), *map(int, row["input_shape"].split("x"))
    images = torch.empty(shape, device="cuda", memory_format=layout).normal_()
    labels = torch.zeros(len(images), dtype=torch.long, device="cuda")
    if trains:
        options = {"nesterov": True, "foreach": False} if old else {"weight_decay": 1e-4}
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, **options)
        _give_gradients(model)
        for p in model.parameters():
            optimizer.state[p]["momentum_buffer"] = torch.empty_like(p)
    start = len(card.sequence)
    if trains:
        optimizer.zero_grad(set_to_none=not old)
    with torch.set_grad_enabled(trains), torch.autocast("cuda", enabled="amp" in row["precision"]):
        output = model(images)
        if trains:
            loss = cross_entropy(output[0] if isinstance(output, tuple) else output, labels)
    if trains:
        loss.backward()
        optimizer.step()
    return since(start)


def _give_gradients(model):
    for p in model.parameters():
        p.grad = torch.empty_like(p)


RECIPES = {
    "timm": (build_classifier, trace_classifier),
    "lambda": (build_classifier, trace_classifier),
    "neusight": (build_language_model, trace_language_model),
}


def trace_rows(rows):
    """Rows of one model, which is built once."""
    build, trace = RECIPES.get(rows[0]["source"], (lambda row: None, trace_script))
    prepare(Trial(Target("script", ""), find_gpu(GPUS.get(rows[0]["source"], "l4")), capped=False))
    model = None
    for row in rows:
        try:
            with torch.device("cuda"):
                model = model or build(row)
            save_trace(trace_path(row), trace(row, model))
        except Exception as error:
            save_trace(trace_path(row), f"{type(error).__name__}: {error}"[:200])


def main() -> None:
    prepare(Trial(Target("script", ""), find_gpu("l4")))
    importlib.import_module("peft")  # once, instead of in every fork
    gc.freeze()
    pending = {settings(row): row for row in chosen_rows() if not trace_path(row).exists()}

    def together(row):
        return (row["source"], row["model"]) if row["source"] in RECIPES else row["case_id"]

    # Scripts go first, since autograd refuses to run in a fork of a process that has used it.
    ordered = sorted(pending.values(), key=lambda row: row["source"] in RECIPES)
    for name, group in groupby(ordered, together):
        rows = list(group)
        print(name, len(rows), file=sys.stderr, flush=True)
        if rows[0]["source"] in RECIPES:
            trace_rows(rows)
        elif child := os.fork():  # the scripts change torch's settings
            os.waitpid(child, 0)
        else:
            trace_rows(rows)
            os._exit(0)


if __name__ == "__main__":
    main()
