"""Builds a command from its public function, so that the two cannot differ."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, get_args

import typer

from trainprobe.cli.delivery import Delivery
from trainprobe.commands.describe.result import Result
from trainprobe.commands.options.entry import SHARED
from trainprobe.records.options import Typed, switch

EPOCHS = Typed("N", "Project memory that keeps growing over N epochs.", kind=float, after="weights")
CPUS = Typed("N", "Scale the data loader's time to a machine with N cores.", kind=int)

OUTPUTS = {
    "json": Typed("FILE", "Write the result as JSON; - for stdout.", file="written"),
    "html": Typed("FILE", "Write the result as one offline page.", file="written"),
    "markdown": Typed("FILE", "Write it as Markdown; - for stdout.", file="written"),
}
_SIMULATED_OUTPUT = "The program's times below are simulated, and its losses mean nothing."
_SHOW_OUTPUT = switch("--show-output", "Show what the program prints.")
_TARGET = typer.Argument(None, metavar="TARGET [ARGS]...", hidden=True)
_TARGETS = (
    "TARGET is train.py, -m package.train, train.ipynb, file.py:job, torchvision:NAME, timm:NAME, "
    "hf:ID, or a command such as torchrun. The options below go before it. Everything after it "
    "is passed to it."
)


def command_for(function: Callable[..., Result], summary: str, **own: Typed) -> Callable[..., None]:
    """`own` are the options that are not shared, by the function's names for them."""
    parameters = inspect.signature(function).parameters
    options = _in_order(own, [name for name in SHARED if name in parameters])

    def command(show_output: bool = False, details: bool = True, **given: Any) -> None:
        files = {name: typed.file for name, typed in options.items()}
        writes = {f"--{name}": given.pop(name) for name in files if files[name] == "written"}
        reads = {f"--{name}": given[name] for name in files if files[name] == "read"}
        delivery = Delivery(writes, reads, show_output, given["verbose"], details)
        if show_output and given.get("gpu"):
            print(_SIMULATED_OUTPUT, file=sys.stderr)
        delivery.finish(function(**_as_arguments(given, options), _caller=delivery))

    declared = [
        _parameter(name, typed.kind, _option(name, typed)) for name, typed in options.items()
    ]
    if "target" in parameters:
        declared.insert(0, _parameter("target", list[str], _TARGET))
        declared.append(_parameter("show_output", bool, _option("show_output", _SHOW_OUTPUT)))
        declared.append(_parameter("details", bool, details_option()))
    command.__signature__ = inspect.Signature(declared)  # type: ignore[attr-defined]
    command.__doc__ = f"{summary}\n\n{_TARGETS}" if "target" in parameters else summary
    return command


def details_option() -> Any:
    return _option("details", switch("--details", "Show the whole report, not only its summary."))


def output(name: str) -> Any:
    """One of OUTPUTS, for a command that is written by hand."""
    return _option(name, OUTPUTS[name])


def _option(name: str, typed: Typed) -> Any:
    flag = typed.flag or f"--{name.replace('_', '-')}"
    return typer.Option(typed.default, flag, metavar=typed.metavar, help=typed.help)


def _in_order(own: dict[str, Typed], shared: list[str]) -> dict[str, Typed]:
    """As --help lists them. A command may word a shared option in its own way."""
    known = {name: get_args(SHARED[name].type)[1] for name in shared} | OUTPUTS
    names, place = list(known), 0
    for name, typed in own.items():
        if name not in known:
            place = names.index(typed.after) + 1 if typed.after else place
            names.insert(place, name)
            place += 1
    return {name: own.get(name) or known[name] for name in names}


def _as_arguments(given: dict[str, Any], options: dict[str, Typed]) -> dict[str, Any]:
    arguments = dict(given)
    for name, value in given.items():
        if name == "target" or options[name].kind == list[str]:
            arguments[name] = value or ()
        elif (options[name].flag or "").startswith("--no-"):
            arguments[name] = not value
    return arguments


def _parameter(name: str, kind: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
