"""Serves torch.compile, and tells a capture of what Dynamo treats specially."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils import checkpoint

from trainprobe.gpu.compiler import flex
from trainprobe.gpu.compiler.analyst import analyst
from trainprobe.gpu.compiler.capture import Capture, thread
from trainprobe.gpu.compiler.regions import Region
from trainprobe.gpu.device.backend import timed
from trainprobe.gpu.device.card import card
from trainprobe.gpu.libraries.stand_ins.flash_operator import Attention
from trainprobe.gpu.nested import leaves

# Dynamo stays out of most of torch's own helpers without ending the graph. It does end it here.
_BREAKING = ("torch.distributed.fsdp", "torch.distributed._composable", "torch.optim")


def install() -> None:
    _serve_compile()
    _follow_checkpoints()
    _follow_functions()
    _follow_disabling()
    flex.install()


def _serve_compile() -> None:
    compile_model = torch.compile

    @functools.wraps(compile_model)
    def compile(model: Any = None, **options: Any) -> Any:
        if model is None:
            return functools.partial(compile, **options)
        if options.get("disable") or sys._getframe(1).f_globals.get("__name__") == flex.MODULE:
            return model  # flex_attention traces itself, which compiles nothing
        region = Region(_name_of(model), _inductor_options(options), bool(options.get("fullgraph")))
        backend = options.get("backend") or "inductor"
        if isinstance(model, nn.Module) and not _objection(backend):
            analyst.expect_questions()  # libraries compile functions that may never be called
        owner = getattr(model, "__self__", None)
        if isinstance(owner, nn.Module) and model == owner.__call__:
            return _compiled_call(owner, region, backend)
        if not isinstance(model, nn.Module):
            return functools.wraps(model)(_compiled(model, region, backend))
        # Programs rely on the wrapper's class and on the names that it gives the weights.
        wrapper: Any = compile_model(model, backend=lambda graph, inputs: graph)  # imports nothing
        wrapper._initialize = lambda: None
        wrapper.forward = _compiled(model, region, backend)
        return wrapper

    torch.compile = compile


def _name_of(model: Any) -> str:
    owner = getattr(model, "__self__", model)
    if isinstance(owner, nn.Module):
        return type(owner).__name__
    return getattr(model, "__qualname__", type(model).__name__).rpartition("<locals>.")[2]


def _inductor_options(options: dict[str, Any]) -> dict[str, Any]:
    mode = options.get("mode") or "default"
    chosen = torch._inductor.list_mode_options(mode) | (options.get("options") or {})
    if options.get("backend") == "cudagraphs":
        chosen["triton.cudagraphs"] = True
    return {
        name.replace("-", "_"): v for name, v in chosen.items() if isinstance(v, int | float | str)
    }


def _compiled(function: Any, region: Region, backend: Any) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        if thread.capture or backend == "eager" or _is_switched_off():
            return function(*args, **kwargs)
        thread.regions += 1
        try:
            if reason := _objection(backend):
                region.note_eager(reason)
                return function(*args, **kwargs)
            return timed(Capture(region).run)(function, args, kwargs)  # it would run no Python
        finally:
            thread.regions -= 1

    return run


def _compiled_call(module: Any, region: Region, backend: Any) -> Callable[..., Any]:
    """As transformers does for decoding. The graph goes inside the call, which may be skipped."""
    inner = _compiled(module._call_impl, region, backend)

    def run(*args: Any, **kwargs: Any) -> Any:
        before, vars(module)["_compiled_call_impl"] = module._compiled_call_impl, inner
        try:
            return module(*args, **kwargs)
        finally:
            vars(module)["_compiled_call_impl"] = before

    return run


def _is_switched_off() -> bool:
    dynamo: Any = torch._dynamo
    is_traced = torch.jit.is_tracing() or torch.compiler.is_exporting()
    return is_traced or dynamo.config.disable or dynamo.eval_frame._stance.stance == "force_eager"


def _objection(backend: Any) -> str:
    if backend != "inductor":
        name = getattr(backend, "__name__", backend)
        return f"only Inductor is simulated, and its backend is {name}"
    if card.is_several:
        return "the process has several cards"
    if card.real:
        return "real values need eager kernels"
    if card.kind != "cuda" or card.gpu.capability < (7, 0):
        return f"Triton has no kernels for the {card.gpu.title}"
    return ""


def _outside(reason: str = "", is_certain: bool = True) -> Any:
    capture = thread.capture
    return capture.outside(reason, is_certain) if capture else contextlib.nullcontext()


def _follow_checkpoints() -> None:
    """In a graph, checkpointing only tells the partitioner what to compute again."""
    module: Any = checkpoint
    name = "_checkpoint_without_reentrant_generator"
    name += "_impl" if hasattr(module, f"{name}_impl") else ""
    generator = getattr(module, name)

    def marking(capture: Capture, context_fn: Any) -> Iterator[None]:
        with capture.checkpointed(getattr(context_fn()[0], "policy_fn", None)):
            yield

    def generate(*args: Any, **kwargs: Any) -> Any:
        if thread.capture is None:
            return generator(*args, **kwargs)
        return marking(thread.capture, kwargs.get("context_fn") or args[2])

    setattr(module, name, generate)


def _follow_functions() -> None:
    """A backward pass written by hand is not on the tape, so its function runs between graphs."""
    function: Any = torch.autograd.Function
    native = inspect.getattr_static(function, "apply")

    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return native.__get__(None, cls)(*args, **kwargs)

    def apply_outside(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        capture = thread.capture
        if capture is None or cls is Attention or cls.__module__.startswith(__package__):
            return apply(cls, *args, **kwargs)
        if cls is checkpoint.CheckpointFunction:
            with capture.checkpointed(None):
                return args[0](*args[2:])
        if not (
            torch.is_grad_enabled() and any(t.requires_grad for t in leaves(torch.Tensor, args))
        ):
            return apply(cls, *args, **kwargs)
        with capture.outside(f"it calls the autograd function {cls.__name__}", is_certain=False):
            return apply(cls, *args, **kwargs)

    function.apply = classmethod(apply_outside)
    graph: Any = torch.autograd.graph
    disable_hooks = graph.disable_saved_tensors_hooks

    @contextlib.contextmanager
    def transforming(message: str) -> Iterator[None]:
        with _outside("it uses torch.func", is_certain=False), disable_hooks(message):
            yield

    graph.disable_saved_tensors_hooks = transforming


def _follow_disabling() -> None:
    """Whatever torch.compiler.disable has wrapped, however early, goes through these two."""
    frames: Any = torch._dynamo.eval_frame
    leave, come_back = frames.set_eval_frame, frames._maybe_set_eval_frame

    def set_eval_frame(callback: Any) -> Any:
        if thread.capture is None or not _breaks(sys._getframe(1).f_locals.get("fn")):
            return leave(callback)
        thread.capture.give_up_loops()
        stack = contextlib.ExitStack()
        stack.enter_context(_outside())
        return stack

    def restore(prior: Any) -> Any:
        return prior.close() if isinstance(prior, contextlib.ExitStack) else come_back(prior)

    def graph_break(*args: Any, **kwargs: Any) -> None:
        optimizer = sys._getframe(1).f_locals.get("self")
        if capture := thread.capture:
            capture.give_up_loops()
            with capture.outside():
                if isinstance(optimizer, torch.optim.Optimizer):
                    _prepare(optimizer)

    frames.set_eval_frame, frames._maybe_set_eval_frame = set_eval_frame, restore
    torch._dynamo.graph_break = graph_break


def _breaks(function: Any) -> bool:
    module = getattr(function, "__module__", None) or ""
    return function is not None and (
        module.startswith(_BREAKING) or module.partition(".")[0] != "torch"
    )


def _prepare(optimizer: Any) -> None:
    """Like Dynamo, keep step counts on the card, and make the first state outside the graph.

    Inductor fuses each weight's update either way, and without foreach they are analysed once.
    """
    for group in optimizer.param_groups:
        if "foreach" in group and not group.get("fused"):
            group["foreach"] = False
            if "capturable" in group and not any(weight.is_cpu for weight in group["params"]):
                group["capturable"] = True
                for state in filter(None, map(optimizer.state.get, group["params"])):
                    state["step"] = state["step"].to(card.device)
    kind = type(optimizer)
    if hasattr(kind, "_init_group") and not hasattr(kind._init_group, "_torchdynamo_disable"):
        kind._init_group = torch.compiler.disable(kind._init_group)
