"""The accelerator of this machine, found without importing torch here."""

import functools
import os
import platform
import shutil
import subprocess
import sys

_ASK = """
import torch
found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
print(f"{found.type} {torch.accelerator.device_count()}" if found else "")
"""


def local_accelerator() -> str | None:
    """Its device type."""
    return _local()[0]


def local_count() -> int:
    """How many of them there are, and at least one."""
    return _local()[1]


@functools.cache
def _local() -> tuple[str | None, int]:
    """Asking torch takes seconds, so that waits for a sign of a driver."""
    drivers = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/dri")
    apple = sys.platform == "darwin" and platform.machine() == "arm64"
    if not (apple or shutil.which("nvidia-smi") or any(map(os.path.exists, drivers))):
        return None, 1
    answer = subprocess.run([sys.executable, "-c", _ASK], capture_output=True, text=True)
    kind, _, count = answer.stdout.strip().rpartition("\n")[2].partition(" ")
    return (kind, int(count)) if kind in ("cuda", "mps", "xpu") else (None, 1)
