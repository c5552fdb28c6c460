"""What is known about each operator. Every module here and in `libraries` may register rules."""

import importlib
import pkgutil

for _package in map(importlib.import_module, (__name__, "trainprobe.gpu.libraries")):
    for _module in pkgutil.iter_modules(_package.__path__, f"{_package.__name__}."):
        importlib.import_module(_module.name)
