"""Which kernels an operator runs."""

from collections.abc import Callable

from trainprobe.gpu.operators.pointwise import elementwise, unmodelled
from trainprobe.gpu.operators.registry import rules_for
from trainprobe.gpu.timing.kernels import Kernel, Setting
from trainprobe.records.activity import Operator


def kernels_of(call: Operator, setting: Setting) -> list[Kernel]:
    try:
        return rule_for(call.name)(call, setting) or elementwise(call, setting)
    except LookupError:  # an overload whose arguments have other names
        return unmodelled(call, setting)


def is_unmodelled(name: str) -> bool:
    """Whether the operator does real arithmetic, which no rule counts."""
    return rule_for(name) is unmodelled


def rule_for(name: str) -> Callable[[Operator, Setting], list[Kernel]]:
    return rules_for(name).time or unmodelled
