"""From a target to its Job."""

import ast
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType

import cloudpickle

from trainprobe.errors import UsageError
from trainprobe.job import Job
from trainprobe.records.trial import Target
from trainprobe.records.wording import nearest
from trainprobe.worker.jobs.flags import Flags, library_of
from trainprobe.worker.jobs.vision import timm_job, torchvision_job
from trainprobe.worker.launch.settings import apply_settings, check_settings

_PACKAGES = {"torchvision": "torchvision", "timm": "timm", "hf": "transformers"}


def load_job(target: Target, flags: Flags) -> Job:
    """The Job that a target names or carries. Its model is not built yet."""
    library = library_of(target.name)
    if target.settings and (library or target.payload is not None):
        raise UsageError(f"--set changes a constant in a file, and {target.name} is not one.")
    if target.payload is not None:
        return _with_objects(cloudpickle.loads(target.payload), flags)
    if library:
        return _ready_made(library, target.name.partition(":")[2], flags)
    file, _, name = target.name.rpartition(":")
    return _with_objects(_find_job(import_file(Path(file), target.settings), file, name), flags)


def _with_objects(job: Job, flags: Flags) -> Job:
    if flags.objects is None:
        return job
    if "objects" not in inspect.signature(job.batch).parameters:
        raise UsageError(
            "--objects is passed on to the Job's batch, which does not take it. "
            "Define it as batch(n, objects=20)."
        )
    batch: Callable[..., object] = job.batch
    return replace(job, batch=partial(batch, objects=flags.objects))


def _ready_made(library: str, name: str, flags: Flags) -> Job:
    package = _PACKAGES[library]
    if not name:
        raise UsageError(f"Name a model after {library}:")
    if importlib.util.find_spec(package) is None:
        raise UsageError(f"{library}: targets need {package}. Run: pip install {package}")
    if library == "hf":
        from trainprobe.worker.jobs.hf import hf_job

        return hf_job(name, flags)
    return torchvision_job(name, flags) if library == "torchvision" else timm_job(name, flags)


def import_file(file: Path, settings: Mapping[str, str]) -> ModuleType:
    """Import under the file's own name, so that its `__main__` block does not run."""
    if not file.is_file():
        raise UsageError(f"There is no file {file}. A Job target is FILE.py:NAME.")
    path = file.resolve()
    tree = ast.parse(path.read_bytes(), str(path))
    check_settings(settings, [tree], str(file))
    apply_settings(tree, settings)
    taken = path.stem in sys.modules or path.stem in sys.stdlib_module_names
    module = ModuleType(f"_trainprobe_{path.stem}" if taken else path.stem)
    module.__file__ = str(path)
    sys.path.insert(0, str(path.parent))
    sys.modules[module.__name__] = module  # pickle and dataclasses look its classes up here
    arguments, sys.argv = sys.argv, [str(file)]  # the flags are the loop's, not the file's
    try:
        exec(compile(tree, str(path), "exec", dont_inherit=True), vars(module))
    finally:
        sys.argv = arguments
    return module


def _find_job(module: ModuleType, file: str, name: str) -> Job:
    if not hasattr(module, name):
        jobs = [key for key, value in vars(module).items() if isinstance(value, Job)]
        hint = f" Its jobs: {', '.join(jobs)}." if jobs else nearest(name, vars(module))
        raise UsageError(f"{file} defines no {name!r}.{hint}")
    found = getattr(module, name)
    if inspect.isfunction(found) or isinstance(found, partial):
        try:
            inspect.signature(found).bind()
        except TypeError:
            raise UsageError(f"{file}:{name} must take no arguments, and return a Job.") from None
        found = found()
    if not isinstance(found, Job):
        raise UsageError(
            f"{file}:{name} gives a {type(found).__name__}, not a Job. "
            "Define trainprobe.Job(model=lambda: ..., batch=lambda n: ...)."
        )
    return found
