"""Carry the Python-level protection into Python programs that the script starts."""

import functools
import os
import subprocess
from pathlib import Path
from typing import Any

from trainprobe.worker.protect.shadow import Shadow

# Python runs this at start-up. The child may be another interpreter, so the package is loaded
# by its path and without its `__init__`; then the `sitecustomize` that this one hides is run.
_STARTUP = """\
import sys

sys.path[:] = [entry for entry in sys.path if entry != {folder!r}]
if sys.version_info >= (3, 10):
    package = sys.modules["trainprobe"] = type(sys)("trainprobe")
    package.__path__ = [{package!r}]
    from trainprobe.worker.protect.guard import PythonLayer

    PythonLayer(**{settings!r}).install()
    del sys.modules["trainprobe"]
ours = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
except ImportError:
    sys.modules["sitecustomize"] = ours
"""


def write_startup(folder: str, settings: dict[str, Any]) -> None:
    package = str(Path(__file__).parents[2])
    code = _STARTUP.format(folder=folder, package=package, settings=settings)
    Path(folder, "sitecustomize.py").write_text(code, encoding="utf-8")


def pass_on(folder: str, shadow: Shadow | None) -> None:
    """Put the start-up `folder` on the children's path, even given an environment of their own."""
    os.environ["PYTHONPATH"] = _first(folder, os.environ.get("PYTHONPATH", ""))
    original: Any = subprocess.Popen.__init__

    @functools.wraps(original)
    def start(self: Any, args: Any, *more: Any, **options: Any) -> None:
        given = options.get("env")
        env = dict(os.environ if given is None else given)
        options["env"] = env | {"PYTHONPATH": _first(folder, env.get("PYTHONPATH", ""))}
        if shadow and options.get("cwd"):
            options["cwd"] = shadow.find(os.fsdecode(options["cwd"])).readable
        original(self, args, *more, **options)

    subprocess.Popen.__init__ = start  # type: ignore[method-assign]


def _first(folder: str, search_path: str) -> str:
    others = [entry for entry in search_path.split(os.pathsep) if entry != folder]
    return os.pathsep.join([folder, *others] if search_path else [folder])
