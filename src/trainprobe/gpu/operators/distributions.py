"""Samplers and their gradients, for which torch has no meta kernel."""

from trainprobe.gpu.operators.registry import Arguments, aten, register
from trainprobe.gpu.operators.tensors import Tensor, like


def _like_the_first(a: Arguments) -> Tensor:
    return like(next(iter(a.values())))


register(
    aten("_sample_dirichlet _dirichlet_grad _standard_gamma _standard_gamma_grad binomial"),
    shape=_like_the_first,
)
