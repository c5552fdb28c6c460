"""--keep: copying a check's files out of its scratch, over nothing unless forced."""

import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from trainprobe.errors import UsageError

_OURS = re.compile(r"model(-[\w.]+)?(\.pt|\.onnx(\.data)?)?|resume\.pt|tokenizer|labels\.json")


@dataclass(frozen=True)
class Keep:
    """Checks its folder when it is made, before any expensive work."""

    folder: str | os.PathLike[str] | None = None
    force: bool = False

    def __post_init__(self) -> None:
        if self.folder is None:
            if self.force:
                raise UsageError("--force lets --keep overwrite files. Give --keep DIR too.")
            return
        folder = Path(os.path.expanduser(self.folder))
        nearest = next(
            path for path in (folder, *folder.absolute().parents) if os.path.lexists(path)
        )
        if not nearest.is_dir():
            raise UsageError(f"--keep {folder}: {nearest} is not a folder.")
        try:
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise UsageError(f"--keep: cannot write in {nearest} ({error.strerror}).") from None
        if folder.is_dir():
            self._refuse([path for path in sorted(folder.iterdir()) if _OURS.fullmatch(path.name)])

    def copy_from(self, source: Path) -> list[str]:
        """Returns what is now in the folder from this check."""
        if self.folder is None or not source.is_dir():
            return []
        folder = Path(os.path.expanduser(self.folder))
        kept = [folder / path.name for path in sorted(source.iterdir())]
        self._refuse([path for path in kept if os.path.lexists(path)])
        try:
            for file in filter(Path.is_file, source.rglob("*")):
                _copy(file, folder / file.relative_to(source))
        except OSError as error:
            raise UsageError(f"--keep: cannot write {error.filename} ({error.strerror}).") from None
        return list(map(str, kept))

    def _refuse(self, existing: list[Path]) -> None:
        if existing and not self.force:
            raise UsageError(
                f"--keep would overwrite {existing[0]}. Name another folder, or pass --force."
            )


def _copy(file: Path, destination: Path) -> None:
    """Whole or not at all, and never through a link to some other file."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as aside:
        os.replace(shutil.copyfile(file, Path(aside, file.name)), destination)
