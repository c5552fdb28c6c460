"""nvidia-smi, for the cards in a JSON file. It runs as a script, and imports nothing of ours."""

import json
import sys
from typing import Any

_UNITS = {"memory": " MiB", "utilization": " %", "power": " W"}
_ALIASES = {"gpu_name": "name", "gpu_uuid": "uuid"}


def answer(cards: list[dict[str, Any]], words: list[str]) -> str:
    flags = _flags(words)
    if chosen := flags.get("-i") or flags.get("--id"):
        cards = [card for card in cards if str(card["index"]) in chosen.split(",")]
    if "-L" in flags or "--list-gpus" in flags:
        return "\n".join("GPU {index}: {name} (UUID: {uuid})".format(**card) for card in cards)
    if "--query-gpu" in flags:
        return _csv(
            cards, flags["--query-gpu"].replace(" ", "").split(","), flags.get("--format", "")
        )
    if any(flag.startswith("--query") for flag in flags):  # no other process uses the cards
        return ""
    fields = ("index", "name", "memory.used", "memory.total")
    rows = ("| {}  {} | {}MiB / {}MiB |".format(*map(card.get, fields)) for card in cards)
    return "\n".join([f"| NVIDIA-SMI {cards[0]['driver_version']} (simulated) |", *rows])


def _flags(words: list[str]) -> dict[str, str]:
    flags: dict[str, str] = {}
    for word in words:
        if word.startswith("-"):
            name, _, flags[name] = word.partition("=")
        elif flags:
            flags[next(reversed(flags))] += word
    return flags


def _csv(cards: list[dict[str, Any]], names: list[str], form: str) -> str:
    units = [_UNITS.get(name.partition(".")[0], "") for name in names]
    header = [
        name + (unit and f" [{unit.strip()}]") for name, unit in zip(names, units, strict=True)
    ]
    rows = [] if "noheader" in form else [header]
    for card in cards:
        values = (card.get(_ALIASES.get(name, name)) for name in names)
        rows.append(
            [
                "[N/A]" if value is None else f"{value}{unit * ('nounits' not in form)}"
                for value, unit in zip(values, units, strict=True)
            ]
        )
    return "\n".join(", ".join(row) for row in rows)


if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        print(answer(json.load(file), sys.argv[2:]))
