"""A function that the program has compiled, and what the result says about it."""

import importlib
from collections import Counter
from collections.abc import Sequence
from types import CodeType
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from trainprobe.gpu.compiler import eager, pieces, running
from trainprobe.gpu.compiler.analyst import analyst, fingerprint, outline
from trainprobe.gpu.compiler.pieces import Piece
from trainprobe.gpu.compiler.programs import Compiled, Settings
from trainprobe.gpu.compiler.traces import Input, Trace
from trainprobe.gpu.device.card import card

Plan = list[tuple[Piece, Compiled]]

_DOUBT = (
    "Its real memory and time may be lower or higher, so the verdict may be wrong in either "
    "direction."
)
_KEPT_PLANS = 64
_plans: dict[str, Plan | str] = {}


class Region:
    def __init__(self, name: str, options: dict[str, Any], is_whole: bool) -> None:
        self.name = name
        self.skipped: set[CodeType] = set()  # functions whose own operators run eagerly
        self._is_whole = is_whole  # fullgraph=True
        self._is_graphed = bool(options.pop("triton.cudagraphs", False))
        self._options = options

    def run(self, trace: Trace, inputs: Sequence[torch.Tensor], eagerly: bool) -> list[Any]:
        if eagerly or sum(not pieces.is_view(call) for call in trace.calls) < 2:
            return eager.run(trace, inputs)
        is_cut = DistributedDataParallel._get_active_ddp_module() is not None
        settings = self._settings()
        key = fingerprint(trace, settings, is_cut, card.gpu.title)
        plan = _plans[key] = _plans.pop(key, "") or _make_plan(trace, settings, is_cut)
        if len(_plans) > _KEPT_PLANS:
            del _plans[next(iter(_plans))]
        if isinstance(plan, str):
            self.note_eager(plan)
            return eager.run(trace, inputs)
        _disclose(trace, key)
        if len(plan) > 1 and not is_cut:
            inputs = running.together(inputs)
        tensors = {-n: tensor for n, tensor in enumerate(inputs, 1)}
        last = {slot: piece for piece, _ in plan for slot in piece.reads}
        for piece, compiled in plan:
            given = [tensors[slot] for slot in piece.reads]
            for slot in piece.reads:
                if last[slot] is piece and slot not in trace.outputs:
                    del tensors[slot]
            results = running.Graph.apply(compiled, self._is_graphed, *given)
            tensors.update(zip(piece.gives, results, strict=True))
            del given, results
        return [tensors[slot] for slot in trace.outputs]

    def note_eager(self, reason: str) -> None:
        _doubt(f"compiled {self.name} was simulated eagerly, because {reason}")

    def note_break(self, reason: str, is_certain: bool) -> None:
        site = card.ledger.where()[0]
        place = f"{self.name}{f' at {site}' if site else ''}"
        if is_certain:
            card.assume(f"The graph of compiled {place} breaks, because {reason}.")
        else:
            _doubt(f"part of compiled {place} was simulated eagerly, because {reason}")

    def note_refusal(self, call: str) -> None:
        if self._is_whole:
            clause = f"the real compiler may refuse {self.name}, which calls {call}"
            card.doubts[clause] = None
            card.warn(f"With fullgraph=True, {clause}. Remove that call or that option.")

    def skip(self, code: CodeType) -> None:
        self.skipped.add(code)
        card.assume(
            f"In compiled {self.name}, the operators of {code.co_name}() itself run eagerly, "
            "because the graph breaks inside its loop."
        )

    def captures_reads(self) -> bool:
        """Whether Dynamo keeps a read of a value in the graph, although it cannot be kept here."""
        config = torch._dynamo.config
        is_asked = config.capture_scalar_outputs or config.capture_dynamic_output_shape_ops
        return self._is_whole or is_asked

    def _settings(self) -> Settings:
        inductor = _changed("torch._inductor.config") | self._options
        inductor.pop("triton.cudagraphs", None)
        options = (
            tuple(sorted(o.items())) for o in (inductor, _changed("torch._functorch.config"))
        )
        return Settings(
            next(options), next(options), torch.backends.cuda.matmul.fp32_precision == "tf32"
        )


def _doubt(clause: str) -> None:
    card.doubts[clause] = None
    card.warn(f"{clause[0].upper()}{clause[1:]}. {_DOUBT}")


def _make_plan(trace: Trace, settings: Settings, is_cut: bool) -> Plan | str:
    has_budget = "activation_memory_budget" in dict(settings.partitioner)  # one for the whole graph
    parts = pieces.whole(trace) if has_budget and not is_cut else pieces.split(trace, is_cut)
    plan = _analyse(trace, parts, settings)
    if isinstance(plan, str) and len(parts) > 1:
        return _analyse(trace, pieces.whole(trace), settings)
    return plan


def _analyse(trace: Trace, parts: list[Piece], settings: Settings) -> Plan | str:
    known = {-n: given for n, given in enumerate(trace.inputs, 1)}
    forms = {
        s: form for call in trace.calls for s, form in zip(call.slots, call.results, strict=True)
    }
    plan: Plan = []
    for piece in parts:
        compiled = analyst.ask(piece.trace(known), settings)
        if isinstance(compiled, str):
            return compiled
        for slot, varies in zip(piece.gives, compiled.differentiable, strict=True):
            if slot >= 0:
                known[slot] = Input(forms[slot], varies, is_weight=False)
        plan.append((piece, compiled))
    return plan


def _disclose(trace: Trace, key: str) -> None:
    card.assume(
        "Compiled code follows the buffers and kernels that this torch's Inductor plans for the "
        "card. The memory that autotuning borrows during the first call is left out."
    )
    card.assume(
        "Dynamo itself did not run. Graph breaks were found where values are read and where calls "
        "act outside torch. Any other that it makes would bring the real run closer to eager."
    )
    if key not in card.compiled:
        card.compiled[key] = outline(trace), len(trace.calls)


def _changed(module: str) -> dict[str, Any]:
    """The plain options that the program has set."""
    entries = importlib.import_module(module)._config.items()
    found = ((name, entry.user_override.get(), entry.default) for name, entry in entries)
    return {n: v for n, v, default in found if isinstance(v, int | float | str) and v != default}


def compiled_calls() -> int:
    """The operators that the real compiler would go through. A second shape makes it general."""
    shapes = Counter(card.compiled.values())
    return sum(length * min(count, 2) for (_, length), count in shapes.items())
