"""Takes a trace through AOTAutograd, Inductor's passes and the min-cut partitioner."""

import functools
import operator
from typing import Any
from unittest import mock

import torch
from torch._functorch import config as partitioner_config
from torch._inductor import compile_fx, config
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import traceback
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import CheckpointPolicy

from trainprobe.gpu.compiler import traces
from trainprobe.gpu.compiler.inductor import lowering
from trainprobe.gpu.compiler.programs import Compiled, Program, Settings
from trainprobe.gpu.compiler.traces import Trace
from trainprobe.gpu.device.card import card
from trainprobe.gpu.nested import each

# Whatever would time kernels on the card, write files, or start other processes.
_INDUCTOR = {
    "max_autotune": False,
    "max_autotune_gemm": False,
    "max_autotune_pointwise": False,
    "coordinate_descent_tuning": False,
    "benchmark_fusion": False,
    "triton.cudagraphs": False,
    "force_disable_caches": True,
    "compile_threads": 1,
    "joint_graph_constant_folding": False,  # it needs values
}
_PARTITIONER = {"force_non_lazy_backward_lowering": True, "enable_autograd_cache": False}
# A stride that Inductor's rules give may not allow a view that the eager one did.
_VIEWS = {"aten::view": "aten::reshape", "aten::_unsafe_view": "aten::reshape"}
_NOWHERE = torch.device("meta")
_run_joint_passes: Any = compile_fx._recursive_joint_graph_passes


def analyse(trace: Trace, settings: Settings) -> Compiled:
    programs: list[Program] = []
    facts: list[Any] = []
    torch.backends.cuda.matmul.fp32_precision = "tf32" if settings.tf32 else "ieee"
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
    with mode:
        inputs = [i.form.empty(_NOWHERE).requires_grad_(i.requires_grad) for i in trace.inputs]

    def lower(graph: Any, examples: Any, **options: Any) -> Any:
        facts.append(torch._guards.TracingContext.get().fw_metadata)
        programs.append(lowering.lower(graph, list(map(_to_card, examples)), options))
        return mock.Mock(_boxed_call=True)

    with (
        config.patch(dict(settings.inductor) | _INDUCTOR),
        partitioner_config.patch(dict(settings.partitioner) | _PARTITIONER),
        mock.patch.object(compile_fx, "min_cut_rematerialization_partition", _partitioner(trace)),
        mock.patch.object(compile_fx, "_recursive_joint_graph_passes", _joint_passes),
        torch._guards.tracing(torch._guards.TracingContext(mode)),
        torch.set_grad_enabled(any(call.grad for call in trace.calls)),
    ):
        compile_fx.compile_fx(_as_module(trace), inputs, inner_compile=lower)
    return _assemble(trace, programs, facts[0])


def _joint_passes(module: Any, **options: Any) -> Any:
    """Autograd cannot run on CUDA without a driver, so the graph moves there only now."""
    module = _run_joint_passes(module, **options | {"input_device": _NOWHERE})
    for node in module.graph.nodes:
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), _to_card)
        tree_map(_to_card, node.meta.get("val"))
    module.recompile()
    return module


def _to_card(value: Any) -> Any:
    if isinstance(value, FakeTensor):
        value.fake_device = card.device
    return card.device if isinstance(value, torch.device) else value


def _partitioner(trace: Trace) -> Any:
    """Dynamo would have told it which inputs are weights, which cost nothing to keep."""
    partition = compile_fx.min_cut_rematerialization_partition
    weights = [n for n, given in enumerate(trace.inputs) if given.is_weight]
    return lambda *args, **options: partition(
        *args, **options | {"static_lifetime_input_indices": weights}
    )


def _as_module(trace: Trace) -> torch.fx.GraphModule:
    def region(*inputs: torch.Tensor) -> list[torch.Tensor]:
        return _play(trace, inputs)

    graph = torch.fx.Graph()
    inputs = tuple(graph.placeholder(f"input_{n}") for n in range(len(trace.inputs)))
    results = graph.call_function(region, inputs)
    pick = functools.partial(graph.call_function, operator.getitem)
    graph.output(tuple(pick((results, n)) for n in range(len(trace.outputs))))
    return torch.fx.GraphModule(torch.nn.Module(), graph)


def _play(trace: Trace, inputs: Any) -> list[torch.Tensor]:
    tensors, meta = traces.begin(trace, inputs), traceback.get_current_meta()
    for call in trace.calls:
        if call.checkpoint:
            meta.update(recompute=CheckpointPolicy[call.policy], ac_graph_id=call.checkpoint)
        name = _VIEWS.get(call.operator, call.operator)
        args, kwargs = each(torch.device, lambda device: _NOWHERE, (call.args, call.kwargs))
        traces.perform(call._replace(operator=name, args=args, kwargs=kwargs), tensors)
        for key in ("recompute", "ac_graph_id"):
            meta.pop(key, None)
    return [tensors[slot] for slot in trace.outputs]


def _assemble(trace: Trace, programs: list[Program], facts: Any) -> Compiled:
    forward, backward = programs[0], programs[1] if len(programs) > 1 else None
    forward = forward._replace(outputs=forward.outputs[facts.num_mutated_inp_runtime_indices :])
    differentiable = [bool(backward and info.requires_grad) for info in facts.output_info]
    saved = len(forward.outputs) - len(trace.outputs)
    if backward and len(backward.inputs) != saved + sum(differentiable):
        raise ValueError("its backward pass takes more than saved tensors and gradients")
    if not backward and (saved or any(info.requires_grad for info in facts.output_info)):
        raise ValueError("its backward pass was not lowered")
    return Compiled(forward, backward, differentiable)
