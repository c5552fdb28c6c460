"""The last line of defence: a tracker's or the Hub's client may read over HTTP, and nothing else.

The switches in trackers.py let a program carry on. This catches the calls that they do not know.
"""

import functools
import re
import sys
from types import FrameType, ModuleType
from typing import Any

from trainprobe.when_imported import when_imported

_CLIENTS = {
    "aim", "clearml", "comet_ml", "dagshub", "dvclive", "huggingface_hub", "kagglehub", "mlflow",
    "neptune", "neptune_scale", "sentry_sdk", "swanlab", "trackio", "ultralytics", "wandb",
}  # fmt: skip
_READING = ("GET", "HEAD", "OPTIONS")
_READING_POSTS = re.compile(r"/paths-info\b|/api\.kaggle\.com/.*/(Get|List|Download)")
_WRITING_GETS = re.compile(r"/xet-write-token\b")  # with it, native code would do the upload


def refuse_uploads() -> None:
    when_imported("http.client", _guard_standard_client)
    for name in ("httpx", "httpx2"):
        when_imported(name, _guard_httpx)


def _check(method: str, url: str) -> None:
    reads = method.upper() in _READING or _READING_POSTS.search(url)
    if (not reads or _WRITING_GETS.search(url)) and (client := _calling_client()):
        raise PermissionError(f"trainprobe does not let {client} send or change anything")


def _calling_client() -> str | None:
    """Not one that only called the program back, as a sweep or a trainer does."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _CLIENTS or package == "__main__":
            return package if package in _CLIENTS else None
        frame = frame.f_back
    return None


def _guard_standard_client(client: ModuleType) -> None:
    """urllib and requests both come through here, before they connect."""
    original = client.HTTPConnection.putrequest

    @functools.wraps(original)
    def putrequest(self: Any, method: str, url: str, *args: Any, **options: Any) -> Any:
        _check(method, f"//{self.host}{url}")
        return original(self, method, url, *args, **options)

    client.HTTPConnection.putrequest = putrequest


def _guard_httpx(httpx: ModuleType) -> None:
    def guarded(original: Any) -> Any:
        @functools.wraps(original)
        def send(self: Any, request: Any, **options: Any) -> Any:
            _check(request.method, str(request.url))
            return original(self, request, **options)

        return send

    for client in (httpx.Client, httpx.AsyncClient):
        client.send = guarded(client.send)
