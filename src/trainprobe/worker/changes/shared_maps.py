"""Lets the guides of one search reuse what `datasets` has mapped, such as tokenised text.

A run that gives a verdict does all its own work, since a map may use the device.
"""

import os
from functools import partial
from pathlib import Path
from typing import Any

from trainprobe.records.activity import Activity
from trainprobe.records.trial import SHARED_FOLDER
from trainprobe.when_imported import when_imported


def install(activity: Activity) -> None:
    if folder := os.environ.get(SHARED_FOLDER):
        when_imported("datasets.arrow_dataset", partial(_share, activity, Path(folder)))


def _share(activity: Activity, folder: Path, module: Any) -> None:
    own_place = getattr(module.Dataset, "_get_cache_file_path", None)
    if own_place is None:
        return

    def place(dataset: Any, fingerprint: str) -> str:
        own = Path(own_place(dataset, fingerprint))
        parts = f"{own.stem}*"  # one for each process that maps
        activity.has_borrowed |= any(folder.glob(parts))
        is_reusable = fingerprint in own.name and not any(own.parent.glob(parts))
        return str(folder / own.name if is_reusable else own)

    module.Dataset._get_cache_file_path = place
