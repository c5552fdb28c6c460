"""What a notebook's cells can call in place of IPython."""

import os
import re
import sys
from typing import Any


def putenv(text: str, namespace: dict[str, Any]) -> None:
    """%env NAME=VALUE, or %env NAME VALUE."""
    parts = re.split(r"\s*=\s*|\s+", _expand(text, namespace), maxsplit=1)
    if len(parts) == 2:
        os.environ[parts[0]] = parts[1]


def chdir(text: str, namespace: dict[str, Any]) -> None:
    """%cd FOLDER. Like IPython, it reports a missing folder and goes on."""
    folder = _expand(text.removeprefix("-q "), namespace).strip("'\"")
    try:
        os.chdir(os.path.expanduser(folder or "~"))
    except OSError as error:
        print(error, file=sys.stderr)


def display(*objects: object, **options: object) -> None:
    for shown in objects:
        print(repr(shown))


def _expand(text: str, namespace: dict[str, Any]) -> str:
    """Fill in $name and {name} from the notebook's variables."""
    return re.sub(
        r"\$(\w+)|\{(\w+)\}", lambda match: str(namespace.get(match[1] or match[2], match[0])), text
    )
