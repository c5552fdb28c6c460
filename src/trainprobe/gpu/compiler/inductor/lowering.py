"""Lowers and schedules one graph, and reads the memory plan of the code that would be generated."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch._inductor import compile_fx, ir
from torch._inductor.codegen import wrapper
from torch._inductor.codegen.common import Kernel
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V

from trainprobe.gpu.compiler.programs import (
    Drop,
    Fused,
    Library,
    Named,
    Program,
    Reuse,
    Share,
    Step,
    Take,
)
from trainprobe.gpu.compiler.traces import Form


def lower(module: Any, examples: Any, options: dict[str, Any]) -> Program:
    kind = {name: options.get(name, False) for name in ("is_inference", "is_backward")}
    compile_fx.view_to_reshape(module)
    with torch.no_grad():
        mode = compile_fx.fake_tensor_prop(module, examples)
    compile_fx._recursive_record_original_output_strides(module)
    with V.set_fake_mode(mode), V.set_debug_handler(DebugContext()):
        compile_fx._recursive_post_grad_passes(module, is_inference=kind["is_inference"])
        graph: Any = GraphLowering(module, examples, shape_env=mode.shape_env, **kind)
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
            graph.run(*examples)
            graph.init_wrapper_code()
            graph._update_scheduler()
            program = _read(graph, kind["is_inference"])
    # The backward pass is lowered for the strides that the forward one really gives.
    strides = torch._guards.TracingContext.get().output_strides
    if strides is not None:
        strides.extend(output and output.form.stride for output in program.outputs)
    return program


def _read(graph: Any, is_inference: bool) -> Program:
    code, scheduler = graph.wrapper_code, graph.scheduler
    for node in scheduler.nodes:
        _run(node, scheduler, code)
    code.run_wrapper_ir_passes(is_inference)
    inputs = [Named(name, _form(value)) for name, value in graph.graph_inputs_original.items()]
    outputs = [_output(value, scheduler) for value in graph.graph_outputs]
    return Program(inputs, [step for line in code.lines for step in _steps(line)], outputs)


def _run(node: Any, scheduler: Any, code: Any) -> None:
    """What generating its kernel does to memory, without the generating."""
    scheduler.current_node = node
    scheduler.buffer_names_to_free.update(node.last_usage)
    kernel: Any = Kernel(increase_kernel_count=False)
    with V.set_kernel_handler(kernel):
        for part in node.get_nodes():
            part.decide_inplace_update()
        is_generated = isinstance(node.get_nodes()[0], SchedulerNode)
        if is_generated:
            V.graph.removed_buffers |= _in_registers(node, scheduler, kernel)
        for part in node.get_nodes():
            part.mark_run()
    if node.is_extern():
        code.writeline(list(_external(node)))
    elif is_generated:
        code.writeline([_fused(node)])
    scheduler.free_buffers()
    scheduler.available_buffer_names.update(node.get_buffer_names())
    scheduler.completed_operations.update(node.get_operation_names())


def _in_registers(node: Any, scheduler: Any, kernel: Any) -> list[str]:
    """The buffers that only this kernel uses, unless they stand in the place of one that stays."""
    inside, shared = node.get_operation_names(), kernel.args.inplace_buffers
    local = {
        name
        for name in node.get_buffer_names()
        if scheduler.can_buffer_be_removed_through_fusion(name, inside)
    }
    return [name for name in local if name not in shared or local >= {*shared[name].other_names}]


def _fused(node: Any) -> Fused:
    elements = max(int(part.group[1][0] * part.group[1][1]) for part in node.get_nodes())
    accesses = Counter(access.name for access in node.read_writes.reads_and_writes())
    buffers = (V.graph.get_buffer(n) for n in sorted(accesses) if n not in V.graph.removed_buffers)
    forms = {buffer.get_name(): _form(buffer) for buffer in buffers if buffer.has_tensor_output()}
    # The cache serves repeated reads, and a lookup touches only part of its table.
    nbytes = sum(
        form.dtype.itemsize * min(math.prod(form.shape), accesses[name] * elements)
        for name, form in forms.items()
    )
    operands = tuple(forms.values())
    return Fused(nbytes, elements, bool(node.is_reduction()), operands)


def _external(node: Any) -> Iterator[Step]:
    """A kernel that makes its own outputs. Inductor plans only when those are freed."""
    call = node.node
    if isinstance(call, ir.MultiOutput):
        return
    sources = call.get_inputs_that_alias_output()
    for output in _leaves(getattr(call, "outputs", ())) or [call]:
        if isinstance(output.layout, ir.Layout) and not output.should_allocate():
            name = output.get_name()
            if name in V.graph.scheduler.name_to_buf and name not in V.graph.removed_buffers:
                yield Share(name, sources[0]) if sources else Take(name, _form(output))
    if not sources or call.get_mutation_names():
        yield _library(call, int(node.get_read_write_buffers_sizes()))


def _leaves(outputs: Any) -> list[Any]:
    return [
        leaf for leaf in torch.utils._pytree.tree_leaves(outputs) if isinstance(leaf, ir.Buffer)
    ]


def _library(call: Any, nbytes: int) -> Library:
    if isinstance(call, ir.FallbackKernel):
        args, kwargs = call.unflatten_args(call.inputs, call.constant_args)
    else:
        args, kwargs = [*call.inputs, *call.constant_args], call.kwargs
    name = str(call.python_kernel_name).rpartition(".")[2].removeprefix("bias_")
    is_wrapped = str(call.python_kernel_name).startswith("extern_kernels.")
    name = f"aten::{name}" if is_wrapped or not call.op_overload else call.op_overload.name()
    return Library(name, _plain(args), _plain(kwargs), nbytes)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, ir.IRNode):
        return _form(value) if value.has_tensor_output() else None
    return int(value) if getattr(value, "is_Integer", False) else value


def _steps(line: Any) -> list[Step]:
    if isinstance(line, list):
        return line
    if isinstance(line, wrapper.AllocateLine):
        return [Take(line.node.get_name(), _form(line.node))]
    if isinstance(line, wrapper.ReinterpretLine):
        return [Share(line.reused_as.get_name(), line.node.get_name())]
    if isinstance(line, wrapper.ReuseLine):
        old = line.node.get_name()
        return [
            Reuse(line.reused_as.get_name(), old, _form(line.reused_as)),
            *([Drop(old)] if line.delete_old else []),
        ]
    if isinstance(line, wrapper.FreeLine) or (
        isinstance(line, wrapper.FreeIfNotReusedLine) and not line.is_reused
    ):
        return [Drop(line.node.get_name())]
    return []


def _output(value: Any, scheduler: Any) -> Named | None:
    if not (isinstance(value, ir.IRNode) and value.has_tensor_output()):
        return None
    name = value.get_name()
    return Named(scheduler.mutation_real_name.get(name, name), _form(value))


def _form(value: Any) -> Form:
    layout = value.get_layout()
    shape, stride = (tuple(map(int, sizes)) for sizes in (layout.size, layout.stride))
    return Form(shape, stride, value.get_dtype(), int(layout.offset))
