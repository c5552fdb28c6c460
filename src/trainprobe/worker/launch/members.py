"""--set CFG.batch_size=8: attributes of a top-level class or object, and keys of a dictionary.

Where the source spells the member out, its expression is replaced, so that what is derived from it
follows. Elsewhere it is assigned as soon as its owner exists.
"""

import ast
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainprobe.errors import UsageError
from trainprobe.records.wording import nearest
from trainprobe.worker.launch.constants import literal, placed, statements, targets

Path = tuple[str, ...]
_ASSIGN = "__import__('trainprobe.worker.launch.members', fromlist=['_']).assign({}, {!r}, {!r})"
_BAGS = ("dict", "SimpleNamespace", "Namespace", "OrderedDict")  # they hold what they are given


@dataclass
class _Definition:
    """A name or a member, where the source gives it a value."""

    path: Path
    value: ast.AST
    replace: Callable[[ast.expr], object] | None  # None where it has no expression of its own
    block: list[ast.stmt]
    statement: ast.stmt  # at the top level


def check_member(name: str, trees: Sequence[ast.Module], program: str) -> None:
    """Raise UsageError if the source shows that there is no such member."""
    path = tuple(name.split("."))
    found = [each for tree in trees for each in _definitions(tree)]
    classes = {d.path: d.value for d in found if isinstance(d.value, ast.ClassDef)}
    depth = max(
        (n for n in range(len(path) + 1) if any(d.path == path[:n] for d in found)), default=0
    )
    owners = [each.value for each in found if each.path == path[:depth]]
    known = {d.path[depth] for d in found if d.path[:-1] == path[:depth]}
    for owner in owners if depth < len(path) else []:
        if (more := _other_members(owner, classes)) is None:
            return  # only the run can tell
        known |= more
    if depth < len(path) and path[depth] not in known:
        raise _missing(name, ".".join(path[:depth]) or program, path[depth], sorted(known))


def spells_out(tree: ast.Module, name: str) -> bool:
    return any(d.replace and ".".join(d.path) == name for d in _definitions(tree))


def set_member(tree: ast.Module, name: str, text: str) -> None:
    path = tuple(name.split("."))
    found = list(_definitions(tree))
    spelled = [each for each in found if each.path == path and each.replace]
    for each in spelled:
        assert each.replace is not None and isinstance(each.value, ast.expr)
        each.replace(literal(text, each.value, each.value))
    owners = [] if spelled else [each for each in found if each.path == path[: len(each.path)]]
    deepest = max((len(each.path) for each in owners), default=0)
    for each in (owner for owner in owners if len(owner.path) == deepest):
        call = ast.parse(_ASSIGN.format(path[0], name, text)).body[0]
        each.block.insert(each.block.index(each.statement) + 1, placed(call, each.statement))


def assign(owner: Any, name: str, text: str) -> None:
    """Called by the program, with the object that the name's first part stands for."""
    path = name.split(".")
    for depth, key in enumerate(path[1:], 1):
        is_mapping = isinstance(owner, Mapping)
        known = [str(each) for each in (owner if is_mapping else dir(owner))]
        if key not in known and (is_mapping or not hasattr(owner, key)):
            raise _missing(name, ".".join(path[:depth]), key, known)
        parent, owner = owner, owner[key] if is_mapping else getattr(owner, key)
    old = ast.Constant(owner) if isinstance(owner, str | bool) else None
    value = ast.literal_eval(literal(text, old, ast.Pass()))
    if isinstance(parent, MutableMapping):
        parent[key] = value
    elif dataclasses.is_dataclass(parent) and not isinstance(parent, type):
        object.__setattr__(parent, key, value)  # it may be frozen
    else:
        try:
            setattr(parent, key, value)
        except AttributeError as error:
            raise UsageError(f"--set {name}: {error}. Set it where it is made.") from None


def _missing(name: str, owner: str, key: str, known: Sequence[str]) -> UsageError:
    public = [each for each in known if not each.startswith("_")]
    hint = nearest(key, public) or (f" It has: {', '.join(public[:20])}." if public else "")
    return UsageError(f"--set {name}: {owner} has no {key}.{hint}")


def _definitions(tree: ast.Module) -> Iterator[_Definition]:
    for block, statement in list(statements(tree.body)):
        for path, value, replace in _defined((), statement):
            yield _Definition(path, value, replace, block, statement)


def _defined(prefix: Path, node: ast.stmt) -> Iterator[tuple[Path, ast.AST, Any]]:
    if isinstance(node, ast.ClassDef):
        yield (*prefix, node.name), node, None
        for _, inner in statements(node.body):
            yield from _defined((*prefix, node.name), inner)
    elif isinstance(node, ast.Import | ast.ImportFrom):
        for alias in node.names:
            yield (*prefix, alias.asname or alias.name.partition(".")[0]), node, None
    elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
        for target in targets(node):
            for part in target.elts if isinstance(target, ast.Tuple) else [target]:
                if not (path := _path(part)) or path in map(_path, ast.walk(node.value)):
                    continue  # `CFG.lr = CFG.lr * 2` only derives it
                if [part] == targets(node):
                    replace = functools.partial(setattr, node, "value")
                    yield from _within((*prefix, *path), node.value, replace)
                else:
                    yield (*prefix, *path), node, None


def _within(path: Path, value: ast.expr, replace: Any) -> Iterator[tuple[Path, ast.AST, Any]]:
    yield path, value, replace
    yield from _parts(path, value)


def _parts(path: Path, value: ast.expr) -> Iterator[tuple[Path, ast.AST, Any]]:
    if isinstance(value, ast.Dict):
        for index, key in enumerate(value.keys):
            if isinstance(key, ast.Constant):
                replace = functools.partial(value.values.__setitem__, index)
                yield from _within((*path, str(key.value)), value.values[index], replace)
    elif isinstance(value, ast.Call):
        for keyword in (each for each in value.keywords if each.arg):
            replace = functools.partial(setattr, keyword, "value")
            yield from _within((*path, str(keyword.arg)), keyword.value, replace)
        if len(value.args) == 1 and isinstance(value.args[0], ast.Dict):  # EasyDict({...})
            yield from _parts(path, value.args[0])


def _path(node: ast.AST) -> Path:
    """Of `a.b["c"]`. Empty for anything else."""
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute) and (owner := _path(node.value)):
        return (*owner, node.attr)
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return (*owner, str(node.slice.value)) if (owner := _path(node.value)) else ()
    return ()


def _other_members(value: ast.AST, classes: Mapping[Path, ast.AST]) -> set[str] | None:
    """Those that it has without a definition of their own. None if the source cannot say."""
    if isinstance(value, ast.ClassDef):
        if any(_path(base) != ("object",) for base in value.bases):
            return None
        names = (getattr(n, "id", None) or getattr(n, "attr", "") for n in _stored(value))
        return set(names)
    if isinstance(value, ast.Call):
        if (made := _path(value.func)) in classes:
            return _other_members(classes[made], classes)
        is_plain = not value.args and all(keyword.arg for keyword in value.keywords)
        return set() if is_plain and made[-1:] and made[-1] in _BAGS else None
    if isinstance(value, ast.Dict):
        return set() if all(isinstance(key, ast.Constant) for key in value.keys) else None
    return set() if isinstance(value, ast.Constant) and value.value is not None else None


def _stored(node: ast.AST) -> Iterator[ast.AST]:
    return (part for part in ast.walk(node) if isinstance(getattr(part, "ctx", None), ast.Store))
