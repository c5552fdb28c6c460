"""Switch off experiment trackers and uploads, so that a trial leaves no run and no model behind."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from types import ModuleType
from typing import Any

from trainprobe.when_imported import when_imported
from trainprobe.worker.protect import sweeps, uploads
from trainprobe.worker.protect.patching import find, rebind

_ENVIRONMENT = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "COMET_START_ONLINE": "0",
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "YOLO_OFFLINE": "true",
}
_TRACKIO_REMOTES = ("space_id", "server_url", "dataset_id", "bucket_id", "webhook_url")

# A script's own arguments outrank the environment, so these are overridden as well.
_FORCED: dict[str, dict[str, dict[str, Any]]] = {
    "wandb": {"init": {"mode": "disabled"}},
    "comet_ml": {
        "Experiment.__init__": {"disabled": True},
        "ExistingExperiment.__init__": {"disabled": True},
        "start": {"online": False},
    },
    "neptune": {"Run.__init__": {"mode": "debug"}, "Model.__init__": {"mode": "debug"}},
    "neptune_scale": {"Run.__init__": {"mode": "disabled"}},
    "swanlab": {"init": {"mode": "disabled"}},
    "trackio": {"init": dict.fromkeys(_TRACKIO_REMOTES)},
}

_SKIPPED = {
    "wandb": ["login"],
    "trackio": ["sync", "freeze", "show"],
    "huggingface_hub._login": ["login", "notebook_login", "interpreter_login"],
    "boto3.s3.transfer": ["S3Transfer.upload_file"],
    "boto3.s3.inject": ["upload_fileobj"],
    "kagglehub": ["model_upload", "dataset_upload"],
    "datasets": ["Dataset.push_to_hub", "DatasetDict.push_to_hub", "IterableDataset.push_to_hub"],
}

_HUB_COMMITS = ("create_commit", "upload_file", "upload_folder", "delete_file", "delete_folder")
# Every other method of the Hub's client is taken to change something.
_HUB_READS = re.compile(
    r"(_|get_|list_|search_|fetch_|inspect_|parse_|read_|resolve_|verify_|download_).*"
    r"|.*(_info|_exists|_download)|whoami|auth_check|run_as_future"
)


def switch_off(scratch: str) -> None:
    store = Path(scratch, "mlruns")
    os.environ.update(_ENVIRONMENT)
    for name, calls in _FORCED.items():
        changes = {call: functools.partial(_forcing, forced) for call, forced in calls.items()}
        when_imported(name, functools.partial(_replace, changes))
    for name, skipped in _SKIPPED.items():
        when_imported(name, functools.partial(_replace, dict.fromkeys(skipped, _skipping)))
    when_imported("wandb", sweeps.keep_local)
    when_imported("mlflow", lambda mlflow: _keep_mlflow_local(mlflow, store))
    when_imported("huggingface_hub.hf_api", _stop_hub_changes)
    uploads.refuse_uploads()


def _replace(changes: Mapping[str, Callable[[Any], Any]], module: ModuleType) -> None:
    pairs = []
    for name, change in changes.items():
        if found := find(module, name):
            original = getattr(*found)
            pairs.append((original, functools.wraps(original)(change(original))))
            setattr(*found, pairs[-1][1])
    rebind(pairs)


def _forcing(forced: dict[str, Any], original: Any) -> Any:
    def call(*args: Any, **options: Any) -> Any:
        if original.__module__.startswith("trackio"):  # it falls back on these
            for name in (*_TRACKIO_REMOTES, "registry_bucket_id"):
                os.environ.pop(f"TRACKIO_{name.upper()}", None)
        known = inspect.signature(original).parameters
        is_open = any(each.kind is each.VAR_KEYWORD for each in known.values())
        given = [forced.get(name, value) for name, value in zip(known, args, strict=False)]
        named = {k: v for k, v in forced.items() if is_open or k in known}
        named = {k: v for k, v in named.items() if k not in list(known)[: len(args)]}
        return original(*given, *args[len(given) :], **options | named)

    return call


def _skipping(original: Any) -> Any:
    return lambda *args, **options: None


def _keep_mlflow_local(mlflow: ModuleType, store: Path) -> None:
    """MLflow has no off switch. Every client resolves its address here, so it gets ours."""
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    local = store.as_uri()
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):  # They name what the server holds.
        os.environ.pop(name, None)
    resolvers = {
        "tracking._tracking_service.utils": ("get_tracking_uri", "_resolve_tracking_uri"),
        "tracking._model_registry.utils": ("get_registry_uri", "_resolve_registry_uri"),
    }
    names = [f"{module}.{name}" for module, own in resolvers.items() for name in own]
    _replace(dict.fromkeys(names, lambda _: lambda *args, **options: local), mlflow)


def _stop_hub_changes(hub: ModuleType) -> None:
    pairs = []
    for name, method in list(vars(hub.HfApi).items()):
        if not _HUB_READS.fullmatch(name) and inspect.isfunction(method):
            setattr(hub.HfApi, name, _pretending(hub, method))
            if hasattr(hub, name):  # The module's functions are methods of a client made earlier.
                pairs.append((getattr(hub, name), getattr(hub.api, name)))
    rebind(pairs)


class _NotMade(str):
    """Stands for a job, a bucket or an endpoint, whose id or address the program may print."""

    def __getattr__(self, name: str) -> "_NotMade":
        if name.startswith("_"):
            raise AttributeError(name)
        return self


def _pretending(hub: ModuleType, method: Any) -> Any:
    """Answer as the hub would after success, since callers read the answer."""

    @functools.wraps(method)
    def pretend(self: Any, *args: Any, **options: Any) -> Any:
        repo = str(options.get("repo_id") or next(iter(args), "model"))
        repo = "/".join(["user", *repo.split("/")][-2:])
        answer: Any = None
        if method.__name__ == "create_repo":
            answer = hub.RepoUrl(f"{self.endpoint}/{repo}", endpoint=self.endpoint)
        elif method.__name__ in _HUB_COMMITS:
            url = f"{self.endpoint}/user/not-uploaded/commit/{'0' * 40}"
            answer = hub.CommitInfo(
                commit_url=url, commit_message="", commit_description="", oid="0" * 40
            )
        elif method.__name__.endswith(("_job", "_bucket", "_endpoint")):
            answer = _NotMade("not-made")
        if not options.get("run_as_future"):
            return answer
        done: Future[Any] = Future()
        done.set_result(answer)
        return done

    return pretend
