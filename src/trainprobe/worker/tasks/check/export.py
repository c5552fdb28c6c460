"""The `export` check: ONNX Runtime against the eager model, at shapes chosen to break it."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trainprobe.records.check_trials import KEPT, Train
from trainprobe.records.checks import Check, Export, ExportCase, Status
from trainprobe.records.wording import count, listed
from trainprobe.worker.nesting import leaves
from trainprobe.worker.tasks.check import cases, exporters
from trainprobe.worker.tasks.check.axes import Axis, Inputs, Sizes
from trainprobe.worker.tasks.check.exporters import TITLES, Flat, Runtime
from trainprobe.worker.tasks.check.subjects import Subject, evaluating
from trainprobe.worker.tasks.check.values import (
    brief,
    difference,
    finite_or_none,
    magnitude,
    shape_text,
)

# Of an output's largest value. Correct fp32 exports stay a hundred times below it.
_RELATIVE, _ABSOLUTE = 1e-3, 1e-5
_TIED_SHARE = 0.01  # of integer outputs, which near-ties can flip
_EXAMPLE_SIZE = 2  # the exporters fix any axis that has size 1
_CONSTANTS = (torch.Tensor, int, float, str, torch.dtype, type(None))
_CAUSES = (
    "Look for a size or a value that became a Python number: int(), len(), .item(), or an if or "
    "a loop that depends on the input."
)


class _Answer(Exception):
    def __init__(self, status: Status, detail: str) -> None:
        super().__init__(detail)
        self.check = Check("export", status, detail)


@dataclass
class Exported:
    check: Check
    evidence: Export | None = None
    longest: int | None = None


def export(subject: Subject, stem: str, settings: Train, scratch: Path, tokenizer: Any) -> Exported:
    """Leaves the model on the CPU, in fp32."""
    choices = list(TITLES) if settings.exporter == "auto" else [settings.exporter]
    usable = [each for each in choices if not exporters.missing(each)]
    if not usable:
        needs = listed(exporters.missing(choices[0]))
        return Exported(Check("export", "skip", f"It needs {needs}. {exporters.INSTALL}"))
    torch.backends.mha.set_fastpath_enabled(False)  # its fused kernels have no ONNX form
    try:
        with evaluating(subject.model):
            trial = _Export(subject, settings, tokenizer)
            attempts = []
            for exporter in usable:
                folder = scratch / f"{stem}-{exporter}"
                folder.mkdir()
                attempts.append(trial.attempt(exporter, folder / f"{stem}.onnx"))
                if attempts[-1].check.status == "pass":
                    for file in folder.iterdir():
                        shutil.move(file, scratch / KEPT)
                    break
    except _Answer as early:
        return Exported(early.check)
    return _summed(subject.label, attempts)


def _summed(label: str, attempts: list[Exported]) -> Exported:
    last = attempts[-1]
    told = [attempt.check.detail for attempt in attempts]
    if last.check.status == "pass":
        last.check.detail = f"{label}: {' '.join(reversed(told))}"
        return last
    shown = max(
        attempts, key=lambda attempt: len(attempt.evidence.cases if attempt.evidence else ())
    )
    advice = _CAUSES if any(attempt.evidence for attempt in attempts) else ""
    shown.check = Check("export", "fail", f"{label}: {' '.join(told)} {advice}".strip())
    return shown


class _Export:
    def __init__(self, subject: Subject, settings: Train, tokenizer: Any) -> None:
        self._label, self._opset = subject.label, settings.opset
        model = subject.model
        self._refuse_odd_inputs(subject)
        calls = [call.without_labels(model) for call in subject.calls]
        batches = [{n: exporters.on_host(t) for n, t in c.tensors().items()} for c in calls]
        exporters.move_to_host(model)
        trained = batches[0]
        batches = [each for each in batches if each.keys() == trained.keys()]
        self._flat = Flat(model, calls[0].with_tensors(trained))
        self._require_repeatable(trained)
        sizes = Sizes(trained, subject.shapes)
        batch = self._batch_axis(sizes, trained)
        self._example = batch.resized(trained, _EXAMPLE_SIZE)
        others = sizes.others(batch, settings.dynamic)
        self._axes = [batch, *filter(self._can_change, others)]
        self._rigid = [str(axis) for axis in others if axis not in self._axes]
        for axis in self._axes:
            if axis.size_in(self._example) < _EXAMPLE_SIZE:
                self._example = axis.resized(self._example, _EXAMPLE_SIZE)
        example, axes = self._example, self._axes
        length = next((axis for axis in axes if axis.is_tokens), None)
        self._longest = None
        if length is not None:
            self._longest = cases.longest_accepted(model, length, example, self._accepts)
        self._cases = [
            ("the example", example),
            *((f"training batch {number}", each) for number, each in enumerate(batches, 1)),
            *cases.shape_cases(example, trained, axes, self._longest, self._accepts),
            *cases.value_cases(example, model, axes),
        ]
        if tokenizer is not None and length is not None:
            self._cases += cases.text_cases(tokenizer, example, self._longest, settings.texts)
        elif settings.texts:
            raise _Answer("skip", f"--text needs a tokenizer and token inputs for {self._label}.")

    def attempt(self, exporter: str, path: Path) -> Exported:
        title = TITLES[exporter]
        try:
            exporters.write(self._flat, self._example, self._axes, path, exporter, self._opset)
        except Exception as error:
            if fixed := exporters.fixed_size(error):
                evidence = Export(self._label, exporter, dynamic_axes=list(map(str, self._axes)))
                text = f"with {title}, a dynamic axis came out fixed at {fixed}."
                return self._failed(text, evidence)
            return self._failed(f"{title} raises {brief(error)}.")
        try:
            runtime = Runtime(path)
        except Exception as error:
            return self._failed(f"ONNX Runtime cannot load the file from {title}: {brief(error)}.")
        if self._opset not in (None, runtime.opset):
            return self._failed(f"{title} gave opset {runtime.opset}, not {self._opset}.")
        size = sum(file.stat().st_size for file in path.parent.iterdir())
        evidence = Export(self._label, exporter, runtime.opset, size, list(map(str, self._axes)))
        evidence.cases = [self._run(runtime, name, inputs) for name, inputs in self._cases]
        if fixed := next(filter(None, map(runtime.fixed, self._axes)), ""):
            return self._failed(f"with {title}, the dynamic {fixed}.", evidence)
        if failed := [case for case in evidence.cases if case.status == "fail"]:
            worst = failed[0]
            what = worst.error or f"differs from the eager model by {worst.max_difference:.3g}"
            where = f"{worst.case} ({worst.shape})"
            tally = f"{len(failed)} of {count(len(evidence.cases), 'case')} fail"
            return self._failed(f"with {title}, {tally}; at {where} it {what}.", evidence)
        run = [case for case in evidence.cases if case.status == "pass"]
        largest = max(case.max_difference or 0 for case in run)
        detail = (
            f"ONNX Runtime agrees with the eager model within {largest:.2g} in "
            f"{count(len(run), 'case')}, with {title} at opset {runtime.opset} and dynamic "
            f"{listed([axis.name for axis in self._axes])}."
        )
        if self._rigid:
            detail += f" The model itself takes only one size of {listed(self._rigid)}."
        return Exported(Check("export", "pass", detail), evidence, self._longest)

    def _failed(self, text: str, evidence: Export | None = None) -> Exported:
        return Exported(
            Check("export", "fail", text[0].upper() + text[1:]), evidence, self._longest
        )

    def _run(self, runtime: Runtime, name: str, inputs: Inputs) -> ExportCase:
        case = ExportCase(name, shape_text(inputs), "skip")
        try:
            expected = list(self._flat.outputs(inputs).values())
        except Exception as error:
            case.error = f"the eager model raises {brief(error)}"
            return case
        if any(output.isnan().any() for output in expected):
            case.error = "the eager model gives NaN"
            return case
        case.status = "fail"
        try:
            found = runtime(inputs)
        except Exception as error:
            case.error = f"raises in ONNX Runtime: {str(error).rpartition(' : ')[2].strip()[:200]}"
            return case
        shapes = [[list(output.shape) for output in outputs] for outputs in (found, expected)]
        if shapes[0] != shapes[1]:
            case.error = f"gives outputs of shape {shapes[0]} instead of {shapes[1]}"
            return case
        pairs = [(a, b.to(a.dtype)) for a, b in zip(expected, found, strict=True)]
        largest = max(difference(a, b) for a, b in pairs)
        case.max_difference = finite_or_none(largest)
        case.error = "" if math.isfinite(largest) else "gives NaN or inf where eager does not"
        scores = [(a, b) for a, b in pairs if a.is_floating_point() and a.dim() > 1 and a.numel()]
        if scores:
            a, b = scores[0]
            dim = 1 if a.dim() > 3 else -1  # images hold their classes in the channels
            case.argmax_agrees = torch.equal(a.argmax(dim), b.argmax(dim))
        case.status = "pass" if all(_agrees(a, b) for a, b in pairs) else "fail"
        return case

    def _refuse_odd_inputs(self, subject: Subject) -> None:
        call = subject.calls[0].without_labels(subject.model)
        first = (*call.args, *call.kwargs.values(), None)[0]
        odd = [
            leaf for _, leaf in leaves((call.args, call.kwargs)) if not isinstance(leaf, _CONSTANTS)
        ]
        per_sample = (
            isinstance(first, list | tuple)
            and len(first) > 0
            and all(
                torch.is_tensor(item) and item.dim() == 3 and len(item) in (1, 3) for item in first
            )
        )
        if odd or per_sample or not any(tensor.dim() for tensor in call.tensors().values()):
            what = f"a {type(odd[0]).__name__}" if odd else "a list of samples"
            raise _Answer(
                "skip",
                f"{self._label} takes {what}, not tensors with a batch axis. To check its export, "
                "give a Job a wrapper that does.",
            )

    def _require_repeatable(self, inputs: Inputs) -> None:
        if not self._accepts(inputs):
            self._flat.context = exporters.EverythingOnHost
        try:
            first, second = (self._flat.outputs(inputs) for _ in range(2))
        except Exception as error:
            detail = f"{self._label} does not run on the CPU in fp32 and eval mode: {brief(error)}."
            raise _Answer("skip", detail) from None
        if not first or any(output.isnan().any() for output in first.values()):
            raise _Answer("skip", f"In eval mode {self._label} returns no numbers to compare.")
        if any(not _agrees(first[name], second[name]) for name in first):
            raise _Answer(
                "skip",
                f"In eval mode {self._label} answers differently each time, so no export can "
                "agree with it. Make its sampling or its state depend on self.training.",
            )

    def _batch_axis(self, sizes: Sizes, inputs: Inputs) -> Axis:
        choices = list(sizes.batch_choices())
        for axis in choices:
            if all(self._accepts(axis.resized(inputs, n)) for n in (_EXAMPLE_SIZE, 5)):
                return axis
        detail = f"{self._label} itself does not run at another batch size"
        if len(inputs) == 1 and next(iter(inputs.values())).dim() > 1:
            size = choices[0].size_in(inputs)
            raise _Answer("fail", f"{detail}: its batch axis is fixed at {size} in its code.")
        raise _Answer("skip", f"{detail}, or its inputs do not share a batch axis.")

    def _can_change(self, axis: Axis) -> bool:
        size = axis.size_in(self._example)
        others = (other for other in (size - 1, size + 1, size // 2, 2 * size) if other > 1)
        if any(self._accepts(axis.resized(self._example, n)) for n in others if n != size):
            return True
        if axis.promised:
            raise _Answer("fail", f"{self._label} itself runs only with {axis} fixed at {size}.")
        return False

    def _accepts(self, inputs: Inputs) -> bool:
        try:
            self._flat.outputs(inputs)
        except Exception:
            return False
        return True


def _agrees(expected: torch.Tensor, found: torch.Tensor) -> bool:
    if expected.shape != found.shape:
        return False
    if not expected.is_floating_point():
        return float((expected != found).sum()) <= _TIED_SHARE * expected.numel()
    return difference(expected, found) <= _ABSOLUTE + _RELATIVE * magnitude(expected)
