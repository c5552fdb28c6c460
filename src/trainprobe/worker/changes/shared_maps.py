"""Lets the guides of one search reuse what `datasets` has mapped, such as tokenised text.

A run that gives a verdict does all its own work, since a map may use the device.
"""

import os
from pathlib import Path
from typing import Any

from trainprobe.records.trial import SHARED_FOLDER
from trainprobe.when_imported import when_imported


def install() -> None:
    if folder := os.environ.get(SHARED_FOLDER):
        when_imported("datasets.arrow_dataset", lambda module: _share(module, Path(folder)))


def _share(module: Any, folder: Path) -> None:
    own_place = getattr(module.Dataset, "_get_cache_file_path", None)
    if own_place is None:
        return

    def place(dataset: Any, fingerprint: str) -> str:
        own = Path(own_place(dataset, fingerprint))
        is_reusable = fingerprint in own.name and not any(own.parent.glob(f"{own.stem}*"))
        return str(folder / own.name if is_reusable else own)

    module.Dataset._get_cache_file_path = place
