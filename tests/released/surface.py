"""Describes the public surface. `python surface.py > NAME.json` freezes it for a release."""

import dataclasses
import inspect
import json
import typing
from pathlib import Path

import typer

import trainprobe
from trainprobe.cli.main import app

SAMPLES = Path(__file__).parents[1] / "commands" / "report" / "samples"


def options():
    """For each command, how each of its flags is read."""
    return {
        name: {
            flag: {
                "takes_value": not option.is_flag,
                "repeats": option.multiple,
                "default": option.default,
            }
            for option in command.params
            for flag in (*option.opts, *option.secondary_opts)
            if flag.startswith("-")
        }
        for name, command in typer.main.get_command(app).commands.items()
    }


def parameters():
    """For each public callable, each parameter's position, where it has one, and its default."""
    found = {}
    for name in trainprobe.__all__:
        value = getattr(trainprobe, name)
        if inspect.isfunction(value) or dataclasses.is_dataclass(value):
            found[name] = {
                each.name: {
                    "position": None if each.kind is each.KEYWORD_ONLY else position,
                    "default": "required" if each.default is each.empty else repr(each.default),
                }
                for position, each in enumerate(inspect.signature(value).parameters.values())
            }
    return found


def keys():
    """For each kind of result, the path of every key that its JSON can hold."""
    results = {path.stem.split("-")[0]: trainprobe.report(path) for path in SAMPLES.glob("*.json")}
    results["gpus"] = trainprobe.gpus()[0]
    return {name: sorted(_paths(type(result), "")) for name, result in sorted(results.items())}


def _paths(kind, prefix):
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        for field in dataclasses.fields(kind):
            yield prefix + field.name
            yield from _paths(hints[field.name], f"{prefix}{field.name}.")
    for part in typing.get_args(kind):
        yield from _paths(part, prefix)


def surface():
    return {
        "names": sorted(trainprobe.__all__),
        "options": options(),
        "parameters": parameters(),
        "keys": keys(),
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
