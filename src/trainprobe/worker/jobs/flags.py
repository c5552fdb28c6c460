"""The flags of the built-in training loop. No torch here: the supervisor checks them first."""

import argparse
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from trainprobe.errors import UsageError
from trainprobe.records.trial import Target
from trainprobe.records.wording import nearest

LIBRARIES = ("torchvision", "timm", "hf")
PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "fp16-true", "bf16-true")
OPTIMIZERS = ("adamw", "adam", "sgd", "sgd-momentum", "rmsprop", "adagrad", "adafactor")
EIGHT_BIT_OPTIMIZERS = {"adamw-8bit": "AdamW8bit", "paged-adamw-8bit": "PagedAdamW8bit"}
HF_TASKS = (
    "causal-lm",
    "masked-lm",
    "seq2seq",
    "sequence-classification",
    "token-classification",
    "question-answering",
    "image-classification",
    "semantic-segmentation",
    "object-detection",
    "video-classification",
    "speech-seq2seq",
    "audio-classification",
    "ctc",
    "features",
)

# Flags that only some ready-made jobs take. The rest suit every target.
_ONLY_FOR = {
    "input": LIBRARIES,
    "pretrained": LIBRARIES,
    "seq_len": ("hf",),
    "task": ("hf",),
    "labels": ("hf",),
    "attention": ("hf",),
    "lora": ("hf",),
    "quantize": ("hf",),
    "generate": ("hf",),
    "fused_loss": ("hf",),
}
_TRAINING_ONLY = ("optimizer", "optimizer_impl", "lr", "checkpointing", "accumulate", "fused_loss")
_UNFUSED = ("rmsprop", "adafactor")


@dataclass(frozen=True)
class Flags:
    """How to run a job. None leaves the choice to the job or the model's configuration."""

    batch_size: int = 8
    input: tuple[int, ...] | None = None  # one sample's shape
    seq_len: int | None = None
    precision: str = "fp32"
    optimizer: str | None = None
    optimizer_impl: str | None = None
    lr: float | None = None
    checkpointing: bool = False
    accumulate: int = 1
    inference: bool = False
    channels_last: bool = False
    cudnn_benchmark: bool = False
    steps: int = 4  # optimizer updates; state first meets activations in the second
    pretrained: bool = False
    objects: int | None = None
    seed: int = 0
    task: str | None = None
    labels: int | None = None
    attention: str | None = None
    parallel: str | None = None
    lora: int | None = None  # the adapters' rank
    quantize: str | None = None
    generate: int | None = None  # new tokens for each prompt
    fused_loss: bool = False
    compile: bool = False


def library_of(name: str) -> str | None:
    """The library behind a ready-made target such as `timm:resnet50`; None for a user's job."""
    prefix, colon, _ = name.partition(":")
    return prefix if colon and prefix in LIBRARIES else None


def job_flags(target: Target) -> Flags | None:
    """None for a program that has a loop of its own."""
    return parse_flags(target.args, target.name) if target.kind == "job" else None


def parse_flags(args: Sequence[str], name: str) -> Flags:
    """Read the arguments that follow the target `name`. A repeated flag keeps its last value."""
    parser, known = _parser(name)
    parsed, extra = parser.parse_known_args(list(args))
    if {"--help", "-h"} & set(extra):
        raise UsageError(f"{name} takes {', '.join(known)}.")
    if extra:
        hint = nearest(extra[0].partition("=")[0], known) or f" It takes {', '.join(known)}."
        raise UsageError(f"{name} does not take {extra[0]}.{hint}")
    given = vars(parsed)
    untrained = next((_spell(field) for field in ("generate", "inference") if field in given), "")
    for field in given:
        if field in _ONLY_FOR and library_of(name) not in _ONLY_FOR[field]:
            takers = ", ".join(f"{library}:" for library in _ONLY_FOR[field])
            raise UsageError(f"{_spell(field)} is only for {takers} targets, not for {name}.")
        if field in _TRAINING_ONLY and untrained:
            raise UsageError(f"{_spell(field)} has no effect with {untrained}. Drop one of them.")
    if "generate" in given:
        given = {"inference": True, "steps": 2, **given}
    flags = Flags(**given)
    if flags.quantize and not (flags.lora or flags.inference):
        raise UsageError("Quantised weights cannot be trained. Add --lora 16, or --inference.")
    if flags.quantize and flags.parallel == "fsdp":
        raise UsageError("The built-in loop cannot shard quantised weights. Use --parallel ddp.")
    if flags.optimizer_impl and flags.optimizer in EIGHT_BIT_OPTIMIZERS:
        raise UsageError(f"{flags.optimizer} has one implementation. Drop --optimizer-impl.")
    if flags.optimizer_impl == "fused" and flags.optimizer in _UNFUSED:
        raise UsageError(f"torch has no fused {flags.optimizer}. Use --optimizer-impl foreach.")
    return flags


def refuse(flags: Flags, fields: Iterable[str], subject: str) -> None:
    """Raise if one of these optional flags was given, since it means nothing for `subject`."""
    for field in fields:
        if getattr(flags, field) is not None:
            raise UsageError(f"{_spell(field)} does not apply to {subject}. Leave it out.")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{self.prog}: {message}")


def _parser(name: str) -> tuple[_Parser, list[str]]:
    # Suppressed defaults tell a flag that was given from one that was not.
    parser = _Parser(name, add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    counts = ("--batch-size", "--seq-len", "--accumulate", "--steps", "--objects", "--labels")
    switches = (
        "--checkpointing",
        "--inference",
        "--channels-last",
        "--cudnn-benchmark",
        "--pretrained",
        "--fused-loss",
        "--compile",
    )
    actions = [
        *(add(flag, type=_count) for flag in (*counts, "--lora", "--generate")),
        add("--input", type=_shape),
        add("--precision", choices=PRECISIONS),
        add("--optimizer", type=str.lower, choices=(*OPTIMIZERS, *EIGHT_BIT_OPTIMIZERS)),
        add("--optimizer-impl", choices=("foreach", "fused", "for-loop")),
        add("--lr", type=_rate),
        add("--seed", type=_seed),
        add("--task", choices=HF_TASKS),
        add("--parallel", choices=("ddp", "fsdp")),
        add("--attention", choices=("eager", "sdpa", "flash_attention_2", "flash_attention_3")),
        add("--quantize", choices=("nf4", "int8")),
        *(add(flag, action="store_true") for flag in switches),
    ]
    return parser, [action.option_strings[0] for action in actions]


def _spell(field: str) -> str:
    return "--" + field.replace("_", "-")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"expected a whole number below 2**32, not {text!r}")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    try:
        return tuple(_count(side) for side in text.lower().split("x"))
    except argparse.ArgumentTypeError:
        message = f"expected one sample's shape, such as 3x224x224, not {text!r}"
        raise argparse.ArgumentTypeError(message) from None


def _rate(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a learning rate, such as 1e-4, not {text!r}")
