"""The ready-made job for a Hugging Face model."""

import os
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from trainprobe.errors import UsageError
from trainprobe.job import Job
from trainprobe.worker.jobs.flags import Flags, refuse
from trainprobe.worker.jobs.hf_tasks import TASKS, Sampler, positions_after_padding
from trainprobe.worker.jobs.hf_tuning import adapt
from trainprobe.worker.jobs.training import AUTOCAST_DTYPES, WEIGHT_DTYPES

_GENERATING = ("causal-lm", "seq2seq", "speech-seq2seq")


def hf_job(name: str, flags: Flags) -> Job:
    """A job for the hub id or folder `name`. Only its configuration is read, until it is built."""
    name = os.path.expanduser(name)
    config = _read_config(name)
    task_name = _choose_task(name, config, flags.task)
    task = TASKS[task_name]
    model_class = getattr(transformers, _class_names(task_name, config)[0])
    sampler = Sampler(config, flags, model_class.main_input_name)

    unused = {"seq_len", "input", "labels", "objects"} - set(task.flags)
    if task_name == "features":
        unused.add("input" if sampler.main_input == "input_ids" else "seq_len")
    unused |= set() if task_name in _GENERATING else {"generate"}
    refuse(flags, sorted(unused), f"{name} with --task {task_name}")
    reads_text = "seq_len" not in unused
    if reads_text and task_name != "ctc":
        _check_length(name, sampler.length, sampler.longest)
    if flags.generate:
        _check_room(name, sampler, flags.generate)
    _adjust(config, task_name, flags)

    def model() -> nn.Module:
        built = _build(name, getattr(transformers, task.auto_class), config, flags)
        if sampler.main_input == "input_ids":
            _check_length(name, sampler.length, positions_after_padding(built))
        compute = (AUTOCAST_DTYPES | WEIGHT_DTYPES).get(flags.precision, torch.float32)
        return adapt(built, task_name, flags, compute)

    tokenizer = partial(_load_tokenizer, name) if sampler.main_input == "input_ids" else None
    run = partial(_generate, flags.generate) if flags.generate else None
    return Job(model, partial(task.batch, sampler), run, tokenizer=tokenizer)


def _generate(tokens: int, model: Any, batch: dict[str, Any]) -> torch.Tensor:
    """Greedy, and to the full length on a real device too."""
    prompt = {key: batch[key] for key in batch if key not in ("labels", "decoder_input_ids")}
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    return model.generate(**prompt, **lengths, do_sample=False, use_cache=True, pad_token_id=0)


def _check_room(name: str, sampler: Sampler, tokens: int) -> None:
    prompt = 1 if sampler.config.is_encoder_decoder else sampler.length
    if sampler.longest is not None and prompt + tokens > sampler.longest:
        raise UsageError(
            f"{name} takes at most {sampler.longest} tokens, not {prompt} and {tokens} new ones. "
            "Lower --seq-len or --generate."
        )


def _read_config(name: str) -> Any:
    if os.path.isdir(name) and not os.path.isfile(os.path.join(name, "config.json")):
        raise UsageError(f"The folder {name} has no config.json. Use one from save_pretrained().")
    if not os.path.exists(name) and (name.startswith(".") or os.path.isabs(name)):
        raise UsageError(f"There is no folder {name}.")
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub's client raises many kinds
        raise UsageError(
            f"Cannot read the configuration of hf:{name}: {_first_line(error)} "
            "Check the id and your connection, or give a folder that holds config.json."
        ) from None


def _class_names(task: str, config: Any) -> tuple[str, ...]:
    names = getattr(modeling_auto, TASKS[task].table).get(config.model_type, ())
    return (names,) if isinstance(names, str) else tuple(names)


def _choose_task(name: str, config: Any, wanted: str | None) -> str:
    offered = [task for task in TASKS if _class_names(task, config)]
    if not offered:
        raise UsageError(f"No ready-made job suits {config.model_type}. Write a trainprobe.Job.")
    advice = f"Pass --task with one of: {', '.join(offered)}."
    if wanted:
        if wanted not in offered:
            raise UsageError(f"{config.model_type} models have no {wanted} head. {advice}")
        return wanted
    if not config.architectures:
        return offered[0]
    for task in offered:
        if config.architectures[0] in _class_names(task, config):
            return task
    raise UsageError(f"Cannot tell the task of {name}, a {config.architectures[0]}. {advice}")


def _adjust(config: Any, task: str, flags: Flags) -> None:
    text = config.get_text_config()
    if flags.labels is not None:
        config.num_labels = flags.labels
    if not flags.inference:
        config.use_cache = text.use_cache = False
    # Decoders classify at the last token that is not padding, and many define no padding.
    if task == "sequence-classification" and getattr(text, "pad_token_id", None) is None:
        text.pad_token_id = 0


def _build(name: str, auto_class: Any, config: Any, flags: Flags) -> nn.Module:
    # Without this, the dtype that the weights were published in would overrule --precision.
    renamed = tuple(map(int, transformers.__version__.split(".")[:2])) >= (4, 56)
    options: dict[str, Any] = {
        "dtype" if renamed else "torch_dtype": WEIGHT_DTYPES.get(flags.precision, torch.float32)
    }
    if flags.attention:
        options["attn_implementation"] = flags.attention
    try:
        if not flags.pretrained:
            return auto_class.from_config(config, **options)
        resized = flags.labels is not None
        return auto_class.from_pretrained(
            name, config=config, ignore_mismatched_sizes=resized, **options
        )
    except (OSError, ValueError, ImportError) as error:
        raise UsageError(f"Cannot build hf:{name}: {_first_line(error)}") from None


def _check_length(name: str, length: int, longest: int | None) -> None:
    if longest is not None and length > longest:
        raise UsageError(
            f"{name} takes at most {longest} tokens, not {length}. "
            f"Pass --seq-len {longest} or less."
        )


def _load_tokenizer(name: str) -> Any:
    """The model's tokenizer, or None if it comes without one."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError):
        return None
    # Without its files, transformers 5 makes a tokenizer that knows only the special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_tokens) else None


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
