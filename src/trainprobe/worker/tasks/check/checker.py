"""How a check joins the training run, with nothing but its module and its name in CHECKS."""

import importlib
from typing import Any

from trainprobe.records.checks import Check, Evidence
from trainprobe.worker.hooks.listener import Listener
from trainprobe.worker.tasks.check.session import Session


class Checker(Listener):
    """Hears the program's events. A check's module names its subclass as CHECKER."""

    def __init__(self, session: Session[Any]) -> None:
        self.session = session

    def verdict(self, evidence: Evidence) -> Check:
        """Asked once the training has ended. Warnings and figures may be added to `evidence`."""
        raise NotImplementedError


def checkers(session: Session[Any], names: tuple[str, ...]) -> list[Checker]:
    """Checks that share their observations or have trials of their own name no CHECKER."""
    modules = (importlib.import_module(f"{__package__}.{name}") for name in names)
    return [module.CHECKER(session) for module in modules if hasattr(module, "CHECKER")]
