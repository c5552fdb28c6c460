"""An allocator setting, against fragmentation."""

import os

from trainprobe.commands.fit.case import Case, Recipe, Tested
from trainprobe.records.changes import Variable

_FRAGMENTED = 0.03
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # the first set wins


def expandable_segments(case: Case) -> Tested | None:
    fit = case.base.fit
    cached, peak = fit.breakdown_bytes.get("fragmentation", 0), fit.peak_device_bytes or 0
    if cached <= _FRAGMENTED * peak and not peak - cached < (fit.capacity_bytes or 0) < peak:
        return None
    inherited = {**os.environ, **case.trial.environment}
    name = next((n for n in _ALLOCATOR_VARIABLES if n in inherited), _ALLOCATOR_VARIABLES[0])
    others = [o for o in inherited.get(name, "").split(",") if o and "expandable" not in o]
    value = ",".join([*others, "expandable_segments:True"])
    return case.test(Variable(name, value))


RECIPE = Recipe(expandable_segments, order=10)
