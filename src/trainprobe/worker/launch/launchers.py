"""Asking torchrun, accelerate and deepspeed what they would start, without letting them.

Each reads its own flags and configuration file. That imports torch, so the supervisor has it done
in a process of its own.
"""

import argparse
import contextlib
import importlib
import importlib.util
import io
import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NoReturn

from trainprobe.errors import UsageError

_SPELLINGS = {
    ("torchrun",): "torchrun",
    ("-m", "torch.distributed.run"): "torchrun",
    ("-m", "torch.distributed.launch"): "torch.distributed.launch",
    ("accelerate", "launch"): "accelerate launch",
    ("accelerate-launch",): "accelerate launch",
    ("-m", "accelerate.commands.launch"): "accelerate launch",
    ("deepspeed",): "deepspeed",
    ("-m", "deepspeed.launcher.runner"): "deepspeed",
}
_NOT_GPUS = ("tpu_launcher", "tpu_pod_launcher", "sagemaker_launcher")


@dataclass
class Start:
    """What a launcher would start."""

    words: list[str]  # the program and its arguments
    nproc: int | None = None  # None is one for each card
    nodes: int = 1
    ranked: bool = True  # False where a single process gets no rank
    rank_flag: str = ""
    variables: dict[str, str] = field(default_factory=dict)


class Started(BaseException):
    """Leaves a launcher at the point where it would have started its program."""

    def __init__(self, start: Start) -> None:
        self.start = start


def named_launcher(words: Sequence[str]) -> tuple[str, list[str]] | None:
    """The launcher that the words begin with, and its arguments."""
    for spelling, name in _SPELLINGS.items():
        if words and (os.path.basename(words[0]), *words[1 : len(spelling)]) == spelling:
            return name, list(words[len(spelling) :])
    return None


def read(name: str, args: Sequence[str]) -> Start:
    """Raises UsageError with the launcher's own complaint."""
    said = io.StringIO()
    try:
        with contextlib.redirect_stderr(said), contextlib.redirect_stdout(said):
            return _READERS[name](list(args))
    except Started as started:
        return started.start
    except SystemExit:
        cause = said.getvalue().partition("error: ")[2].strip() or "it names no program to run"
    except UsageError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
    raise UsageError(f"{name}: {cause.rstrip('.')}. See `{name} --help`.")


def main(name: str, *args: str) -> None:
    try:
        answer = asdict(read(name, args))
    except UsageError as error:
        answer = {"error": str(error)}
    print(f"\n{json.dumps(answer)}")


def from_torchrun(args: Any) -> Start:
    """From torchrun's parsed arguments, which accelerate also fills in."""
    count = str(args.nproc_per_node)
    if count not in ("gpu", "auto") and not (count.isdecimal() and int(count)):
        raise UsageError(f"The number of processes must be above zero, gpu or auto, not {count}.")
    return Start(
        _program(args, args.training_script, args.training_script_args),
        nproc=int(count) if count.isdecimal() else None,
        nodes=int(str(args.nnodes).partition(":")[0]),  # the fewest machines hold the most
        rank_flag="" if getattr(args, "use_env", True) else "--local-rank",
    )


def _program(args: Any, name: str, own: Sequence[str]) -> list[str]:
    return [*["-m"] * bool(args.module), name, *own]


def _torchrun(module: str) -> Callable[[list[str]], Start]:
    return lambda args: from_torchrun(importlib.import_module(module).parse_args(args))


def stop_accelerate(launch: Any) -> None:
    """Make accelerate.commands.launch raise Started in place of starting anything."""

    def stopping(prepare: Callable[[Any], Any], ranked: bool) -> Callable[[Any], NoReturn]:
        def launcher(args: Any) -> NoReturn:
            # Without a configuration it counts the cards, and finds none here.
            counted = "num_processes" not in getattr(args, "nondefault", ()) and not (
                args.config_file or os.path.isfile(launch.default_config_file) or args.cpu
            )
            prepared = prepare(args)
            given = prepared[1] if isinstance(prepared, tuple) else prepared
            nodes = args.num_machines or 1
            words = _program(args, args.training_script, args.training_script_args)
            start = Start(words, None if counted else max(args.num_processes // nodes, 1), nodes)
            start.ranked = ranked
            start.variables = {k: v for k, v in given.items() if os.environ.get(k) != v}
            raise Started(start)

        return launcher

    def refuse(*args: Any) -> NoReturn:
        raise UsageError(
            "This accelerate configuration is for TPUs or SageMaker. Name one for GPUs."
        )

    sys.modules["accelerate.utils.launch"].__dict__["is_port_in_use"] = lambda port=None: False
    launch.simple_launcher = stopping(launch.prepare_simple_launcher_cmd_env, ranked=False)
    launch.multi_gpu_launcher = stopping(launch.prepare_multi_gpu_env, ranked=True)
    launch.deepspeed_launcher = stopping(launch.prepare_deepspeed_cmd_env, ranked=True)
    vars(launch).update(dict.fromkeys(_NOT_GPUS, refuse))


def _accelerate(args: list[str]) -> Start:
    if importlib.util.find_spec("accelerate") is None:
        raise UsageError("accelerate is not installed here. Run `pip install accelerate`.")
    launch = importlib.import_module("accelerate.commands.launch")
    stop_accelerate(launch)
    sys.argv[1:] = args  # where its parser looks to see which flags were typed
    launch.launch_command(launch.launch_command_parser().parse_args(args))
    raise UsageError("This version of accelerate starts programs in a way that is not known.")


def _deepspeed(words: list[str]) -> Start:
    if importlib.util.find_spec("deepspeed") is None:
        args = _deepspeed_parser().parse_args(words)
    else:
        args = importlib.import_module("deepspeed.launcher.runner").parse_args(words)
    hosts = [host.partition(":")[2] for host in args.include.split("@")] if args.include else []
    if args.exclude or not (args.num_nodes > 0 or hosts or not os.path.isfile(args.hostfile)):
        raise UsageError("Give deepspeed --num_nodes and --num_gpus in place of a list of hosts.")
    listed = len(hosts[0].split(",")) if hosts and hosts[0] else None
    return Start(
        _program(args, args.user_script, args.user_args),
        nproc=args.num_gpus if args.num_gpus > 0 else listed,
        nodes=max(args.num_nodes, len(hosts), 1),
        rank_flag="" if args.no_local_rank else "--local_rank",
    )


def _deepspeed_parser() -> argparse.ArgumentParser:
    """The flags in common use, for a machine on which DeepSpeed is not installed."""
    parser = argparse.ArgumentParser("deepspeed", allow_abbrev=False)
    for flags in (["--num_gpus", "--num_accelerators"], ["--num_nodes"], ["--master_port"]):
        parser.add_argument(*flags, type=int, default=-1)
    for flags in (["-i", "--include"], ["-e", "--exclude"], ["-H", "--hostfile"]):
        parser.add_argument(*flags, default="")
    for flag in ("--master_addr", "--node_rank", "--launcher"):
        parser.add_argument(flag)
    for flag in ("--module", "--no_python", "--no_local_rank", "--no_ssh", "--bind_cores_to_rank"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("user_script")
    parser.add_argument("user_args", nargs=argparse.REMAINDER)
    return parser


_READERS: dict[str, Callable[[list[str]], Start]] = {
    "torchrun": _torchrun("torch.distributed.run"),
    "torch.distributed.launch": _torchrun("torch.distributed.launch"),
    "accelerate launch": _accelerate,
    "deepspeed": _deepspeed,
}
