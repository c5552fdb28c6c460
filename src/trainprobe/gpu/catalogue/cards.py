"""Find a GPU by name in the catalogue, or in a user's TOML file."""

import difflib
import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from trainprobe.errors import UsageError
from trainprobe.gpu.catalogue.description import describe_gpu, field_of
from trainprobe.records.gpu import Gpu
from trainprobe.userfiles import read_toml

_SCHEMA = 1
_FILES = ("gpus.toml", "geforce.toml", "others.toml")
_MOST = 64
_SEVERAL = re.compile(  # 2xt4, or T4 x2. The x of RTX, GTX or RX is no count
    r"(?P<before>\d+) ?[x*\u00d7] ?(?P<name>.+)"
    r"|(?P<first>.+?) ?(?<!\b[rg]t)(?<!\br)[x*\u00d7] ?(?P<after>\d{1,2})",
    re.IGNORECASE,
)
# Vendor and brand words, size units, and a remark that the card was inferred from a log.
_NOISE = re.compile(
    r"nvidia|tesla|geforce|quadro|[rg]tx|amd|instinct|radeon|apple|gpu"
    r"|(?<=\d)\s*gi?b|\([^()]*inferred\)"
)


def all_gpus() -> list[Gpu]:
    """NVIDIA's cards for servers and desktops, in the catalogue's order."""
    return [gpu for file in _FILES[:-1] for gpu, _ in _read(file)]


def other_gpus() -> list[Gpu]:
    """Laptop parts, and AMD's and Apple's."""
    return [gpu for gpu, _ in _read(_FILES[-1])]


def usable_bytes(gpu: Gpu, memory: int) -> int:
    """What --memory leaves the GPU. On a Mac it is the machine's, and Metal advises a share."""
    if gpu.platform != "mps":
        return memory
    return memory * 3 // 4 if memory >= 36 * 10**9 else memory * 2 // 3


def find_gpu(name_or_path: str) -> Gpu:
    """The card with this name or torch device name, or the one that this TOML file describes."""
    text = os.fspath(name_or_path).strip()
    several = _SEVERAL.fullmatch(text)
    one = (several["name"] or several["first"]) if several else ""
    if text.lower().endswith(".toml") and not os.path.isfile(one):
        return _from_file(text)
    # A name beats a file that happens to share it, such as a log called "t4".
    if os.path.isfile(text) and (os.path.dirname(text) or _key(text) not in _index()):
        return _from_file(text)
    if several and _key(text) not in _index():
        count = int(several["before"] or several["after"])
        return with_count(find_gpu(one), count)
    return _by_name(text)


def with_count(gpu: Gpu, count: int) -> Gpu:
    """So many of that card, for one process."""
    if not 0 < count <= (1 if gpu.platform == "mps" else _MOST):
        raise UsageError(f"One machine cannot hold {count} of {gpu.name}. Write it like 2xt4.")
    name = gpu.name.removeprefix(f"{gpu.count}x") if gpu.count > 1 else gpu.name
    return replace(gpu, name=name if count == 1 else f"{count}x{name}", count=count)


def find_gpus(names: str | Sequence[str]) -> list[Gpu]:
    """The cards in "t4,l4" or ["t4", "l4"], in that order and each once."""
    texts = [names] if isinstance(names, str | os.PathLike) else names
    parts = [
        part
        for text in map(os.fspath, texts)
        for part in ([text] if os.path.isfile(text) else text.split(","))
        if part.strip()
    ]
    if not parts:
        raise UsageError("No GPU was named. `trainprobe gpus` lists them.")
    found: dict[str, Gpu] = {}
    for gpu in map(find_gpu, parts):
        if found.setdefault(gpu.name, gpu) != gpu:
            raise UsageError(
                f"Two different GPUs are called {gpu.name!r}. Set another name in the TOML file."
            )
    return list(found.values())


def _key(name: str) -> str:
    plain = unicodedata.normalize("NFKC", name).lower()
    return re.sub(r"[\W_]", "", _NOISE.sub("", plain))


@cache
def _read(file: str) -> list[tuple[Gpu, list[str]]]:
    """Each card with its aliases."""
    cards = []
    for table in read_toml(Path(__file__).with_name(file))["gpu"]:
        aliases, sources = table.pop("aliases", []), table.pop("sources")
        gpu = describe_gpu(table, table["name"])
        guessed = [field_of(key) for key, text in sources.items() if text.startswith("estimate")]
        cards.append((replace(gpu, estimated=(*guessed, "link_latency_seconds")), aliases))
    return cards


@cache
def _index() -> dict[str, Gpu]:
    """Every spelling of every card."""
    index: dict[str, Gpu] = {}
    for gpu, aliases in (card for file in _FILES for card in _read(file)):
        for spelling in (gpu.name, gpu.title, *aliases):
            if index.setdefault(_key(spelling), gpu) is not gpu:
                raise ValueError(f"The catalogue uses {spelling!r} for two cards")
    return index


def _by_name(name: str) -> Gpu:
    """Only a whole name counts: the nearest card to "rtx2080" is another card."""
    index, key = _index(), _key(name)
    if key in index:
        return index[key]
    family = dict.fromkeys(gpu.name for known, gpu in index.items() if known.startswith(key))
    if len(key) > 2 and len(family) > 1:
        raise UsageError(f"The GPU {name!r} is ambiguous. Choose one of {', '.join(family)}.")
    close = difflib.get_close_matches(key, index, cutoff=0.5)
    nearest = dict.fromkeys(index[known].name for known in close)
    hint = f" Did you mean {' or '.join(nearest)}?" if nearest else ""
    raise UsageError(
        f"Unknown GPU {name!r}.{hint} `trainprobe gpus` lists the catalogue; "
        "a .toml file can describe another card."
    )


def _from_file(path: str) -> Gpu:
    table = read_toml(path)
    try:
        schema = table.pop("schema", _SCHEMA)
        if str(schema).strip() != str(_SCHEMA):
            raise UsageError(
                f"schema is {schema!r}, but this trainprobe reads schema {_SCHEMA}. "
                "Correct it, or upgrade trainprobe."
            )
        base = _base(table.pop("base")) if "base" in table else None
        return describe_gpu(table, Path(path).stem, base)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _base(name: Any) -> Gpu:
    try:
        return _by_name(str(name))
    except UsageError as error:
        raise UsageError(f"base: {error}") from None
