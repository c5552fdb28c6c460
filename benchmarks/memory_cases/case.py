"""The one argument of every script here: a row of memory.csv, as JSON."""

import json
import sys
from types import SimpleNamespace


def read():
    case = SimpleNamespace(**json.loads(sys.argv[1]))
    case.batch = int(case.batch)
    case.model_args = json.loads(case.model_args or "{}")
    case.optimizer = case.optimizer.partition("(")[0]
    for part in case.input_shape.split("+"):  # such as 3x336x336+seq20
        if part.startswith("seq"):
            case.length = int(part.removeprefix("seq"))
        else:
            case.image = tuple(map(int, part.split("x")))
    return case
