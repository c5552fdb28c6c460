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
print(found.type if found else "")
"""


@functools.cache
def local_accelerator() -> str | None:
    """Its device type. Asking torch takes seconds, so that waits for a sign of a driver."""
    drivers = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/dri")
    apple = sys.platform == "darwin" and platform.machine() == "arm64"
    if not (apple or shutil.which("nvidia-smi") or any(map(os.path.exists, drivers))):
        return None
    answer = subprocess.run([sys.executable, "-c", _ASK], capture_output=True, text=True)
    kind = answer.stdout.strip().rpartition("\n")[2]
    return kind if kind in ("cuda", "mps", "xpu") else None
