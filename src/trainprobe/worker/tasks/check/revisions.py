"""Which commit of a hub repository a model was loaded from."""

import re
from typing import Any

from torch import nn

from trainprobe.when_imported import when_imported
from trainprobe.worker.hooks.hooks import Hooks
from trainprobe.worker.tasks.check.census import config_of

_SNAPSHOT = re.compile(r"models--([^/\\]+)[/\\]snapshots[/\\]([0-9a-f]{40})")


class Revisions:
    """Recent releases of transformers keep no note of it, but the cache's paths do."""

    def __init__(self, hooks: Hooks) -> None:
        self._commits: dict[str, str] = {}

        def watch(hub: Any) -> None:
            if hasattr(hub, "cached_files"):
                hooks.replace(hub, "cached_files", self._fetch)

        when_imported("transformers.utils.hub", watch)

    def of(self, model: nn.Module) -> str | None:
        config = config_of(model)
        name = str(getattr(config, "name_or_path", ""))
        return self._commits.get(name.replace("/", "--")) or getattr(config, "_commit_hash", None)

    def _fetch(self, fetch: Any, *args: Any, **kwargs: Any) -> Any:
        paths = fetch(*args, **kwargs)
        for path in map(str, paths or ()):
            match = _SNAPSHOT.search(path)
            # A tokenizer may come from another commit, so the weights have the last word.
            if match and (match[1] not in self._commits or path.endswith((".safetensors", ".bin"))):
                self._commits[match[1]] = match[2]
        return paths
