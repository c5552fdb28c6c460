"""The first trial of `check`: train for some steps, judge them, then save and export."""

import re
import sys
import time
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from trainprobe.records.check_trials import FIRST_STEPS, KEPT, Train, Trained
from trainprobe.records.checks import Check, combined
from trainprobe.records.record import Record
from trainprobe.records.trial import Trial
from trainprobe.records.wording import listed
from trainprobe.worker.channel import Channel
from trainprobe.worker.hooks.listener import Listener
from trainprobe.worker.launch.blame import failure
from trainprobe.worker.tasks.check import census, kept_state, reload
from trainprobe.worker.tasks.check.axes import configured_length
from trainprobe.worker.tasks.check.export import export
from trainprobe.worker.tasks.check.finite import Finite
from trainprobe.worker.tasks.check.histories import Histories
from trainprobe.worker.tasks.check.laps import Laps
from trainprobe.worker.tasks.check.learning import Learning
from trainprobe.worker.tasks.check.revisions import Revisions
from trainprobe.worker.tasks.check.session import Session
from trainprobe.worker.tasks.check.stage import Stage
from trainprobe.worker.tasks.check.subjects import Subject, Subjects
from trainprobe.worker.tasks.check.torch_warnings import TorchWarnings
from trainprobe.worker.tasks.check.update import Update
from trainprobe.worker.tasks.check.values import brief, dtype_name

# (fewest updates, seconds, most updates): quick programs are followed for longer, and so are
# those with a tensor that has not learnt yet.
_USUAL = (4, 10.0, 100)
_IN_DOUBT = (12, 30.0, 200)
_STALLED = 300  # backward passes without an update, which no accumulation explains
_MOST_MODELS = 8
_TRAINERS = ("transformers.trainer", "lightning", "pytorch_lightning", "accelerate.accelerator")
_LIBRARIES = (
    "torch", "torchvision", "transformers", "timm", "peft", "accelerate", "lightning", "onnx",
    "onnxruntime", "onnxscript",
)  # fmt: skip


def train(trial: Trial[Train], channel: Channel) -> Record[Trained]:
    run = _Training(Session(trial, channel))
    listeners = run.histories, run.finite, run.subjects, run.stage, *run.learning.listeners(), run
    run.conclude(run.session.run(*listeners))


class _Training(Listener):
    def __init__(self, session: Session[Train]) -> None:
        self.session = session
        self.histories = Histories(session.hooks)
        self.finite = Finite(session.hooks, self.histories.name_of)
        self.subjects = Subjects(session.hooks, self.histories, session.device.kind)
        self.learning = Learning(session, self.histories, "learning" in session.settings.checks)
        self.stage = Stage(session.hooks)
        self._warnings = TorchWarnings(session.hooks)
        self._revisions = Revisions(session.hooks)
        self._settings = session.settings
        self._found = Trained()
        self._result = self._found.result
        self._started = time.perf_counter()
        self._laps = Laps(session)
        self._backwards_at_update = 0

    def called(self, model: nn.Module, args: Any, kwargs: Any, with_gradients: bool) -> None:
        if with_gradients:
            self._laps.begin()
            self._laps.given(census.unwrapped(model), args, kwargs)

    def backward_began(self, loss: torch.Tensor | None) -> None:
        self._laps.begin()
        if self.finite.fault:
            self.conclude(Record("stopped"))

    def backward_ended(self) -> None:
        self._consider()

    def stepped(self, optimizer: Optimizer) -> None:
        if not self.session.hooks.in_backward:
            self._consider()

    def skipped(self, optimizer: Optimizer, scale: float) -> None:
        self._consider()

    def _consider(self) -> None:
        updates, backwards = self.histories.updates, self.session.hooks.backwards
        is_new = updates > len(self._laps)
        if is_new:
            self._laps.end(self.finite.loss)
            self._backwards_at_update = backwards
            self.session.channel.progress(f"update {updates}")
        stalled = backwards - self._backwards_at_update >= _STALLED
        late = time.perf_counter() - self._started > self.session.trial.timeout / 2
        is_done = self.finite.fault or stalled or (is_new and self._has_enough(updates))
        if is_done or late:
            self._found.is_cut_short = not is_done
            self.conclude(Record("stopped"), stalled)

    def _has_enough(self, updates: int) -> bool:
        if self._settings.steps is not None:
            return updates >= self._settings.steps
        seconds = time.perf_counter() - (self._laps.first_ended or 0)  # the first is slow

        def passed(fewest: int, enough_seconds: float, most: int) -> bool:
            return updates >= most or (updates >= fewest and seconds >= enough_seconds)

        if not passed(*_USUAL):
            return False
        in_doubt = "update" in self._settings.checks and self._update(finished=False).has_doubts
        return not in_doubt or passed(*_IN_DOUBT)

    def _update(self, finished: bool) -> Update:
        return Update(self.histories, self._settings.ignore, finished)

    def conclude(self, record: Record[Trained], stalled: bool = False) -> NoReturn:
        """Judge the training, do what needs the trained models, and end the process."""
        try:
            self.session.hooks.remove()
            self.learning.end()
            with torch.no_grad(), torch.autocast(self.session.device.kind, enabled=False):
                self._judge(record, stalled)
        except Exception as error:
            record = failure(error)
        self._note_versions()
        self.session.finish(self._found, record)

    def _judge(self, record: Record[Trained], stalled: bool) -> None:
        found, result, finite = self._found, self._result, self.finite
        trained = bool(self.session.hooks.backwards or self.histories.updates)
        crashed = record.ending not in ("finished", "stopped")
        if record.ending != "stopped":
            finite.ended(gave_up=crashed or not trained)
        subjects = self.subjects.trained()
        for subject in subjects:
            subject.put_back()
        self._describe(subjects)
        found.has_loader, found.has_model = self.stage.has_loader, self.stage.has_model
        found.picks_device = any(name in sys.modules for name in _TRAINERS)
        if "program" in self._settings.checks and self.session.state is None:
            result.warnings += self._warnings.sentences()
            found.crashed_late = self._has_crashed_late(record)
        if finite.fault or (trained and (found.crashed_late or not crashed)):
            found.concluded = True
            result.checks.append(finite.verdict())
            self.learning.describe(found)
            found.trace_from = finite.trace_from
        if finite.fault or not found.concluded or finite.only_skipped:
            return
        update = self._update(finished=record.ending == "finished" or stalled)
        result.checks.append(update.verdict())
        result.warnings += finite.warnings()
        if "update" in self._settings.checks:
            result.tensors = update.faults()
            result.warnings += update.warnings()
        if subjects:
            self._use_models(subjects)
        else:
            self.learning.train_on_one_batch(found, self._laps.seconds)

    def _has_crashed_late(self, record: Record[Trained]) -> bool:
        updates = self.histories.updates
        is_crash = record.ending in ("raised", "exited") and not record.is_our_bug
        return is_crash and (updates >= FIRST_STEPS or (updates > 0 and self.stage.is_unusual))

    def _describe(self, subjects: list[Subject]) -> None:
        result, finite = self._result, self.finite
        result.device, result.updates = self.session.device_name(), self.histories.updates
        result.fp16_headroom = finite.headroom
        weights = [history.weight for history in self.histories.all.values()]
        weights = [weight for weight in weights if not nn.parameter.is_lazy(weight)]
        if not subjects or not weights:
            return
        model = subjects[0].model
        result.model = type(model).__name__
        result.revision = self._revisions.of(model)
        result.parameters = sum(weight.numel() for weight in weights)
        result.trainable_parameters = sum(w.numel() for w in weights if w.requires_grad)
        dtypes = " and ".join(sorted({dtype_name(weight.dtype) for weight in weights}))
        lowered = self.subjects.autocast
        autocast = f", {dtype_name(lowered)} autocast" if lowered else ""
        result.precision = f"{dtypes} weights{autocast}"
        result.probes += filter(None, [self._laps.probe(model)])

    def _use_models(self, subjects: list[Subject]) -> None:
        settings, session = self._settings, self.session
        if left_out := [subject.label for subject in subjects[_MOST_MODELS:]]:
            self._result.warnings.append(f"Not reloaded or exported: {', '.join(left_out)}.")
        stems = [re.sub(r"[^\w.]", "_", subject.label) for subject in subjects]
        stems = ["model"] if len(subjects) == 1 else [f"model-{stem}" for stem in stems]
        named = dict(zip(stems[:_MOST_MODELS], subjects, strict=False))
        self._found.longest = configured_length(subjects[0].model)
        (session.channel.scratch / KEPT).mkdir(exist_ok=True)
        self._leave()
        tokenizer = self._tokenizer() if settings.keep or "export" in settings.checks else None
        if settings.keep:
            self._keep(subjects[0].model, tokenizer)
        self.learning.train_on_one_batch(self._found, self._laps.seconds)
        if settings.keep or "reload" in settings.checks:
            self._save(named)
        if "export" in settings.checks:
            self._leave()
            self._export(named, tokenizer)

    def _tokenizer(self) -> Any:
        job = self.session.state.job if self.session.state else None
        try:
            return job.tokenizer() if job and job.tokenizer else census.tokenizer()
        except Exception as error:
            self._result.warnings.append(f"No text was tried: tokenizer() raised {brief(error)}.")
            return None

    def _keep(self, model: nn.Module, tokenizer: Any) -> None:
        folder = self.session.channel.scratch / KEPT
        kept_state.save_labels_and_tokenizer(model, tokenizer, folder)
        try:
            state = kept_state.training_state(self.histories, self.session.device.kind)
            torch.save(state, folder / "resume.pt")
        except Exception as error:
            (folder / "resume.pt").unlink(missing_ok=True)
            self._result.warnings.append(f"The resume state cannot be saved: {brief(error)}.")

    def _save(self, named: dict[str, Subject]) -> None:
        session = self.session
        for stem, subject in named.items():
            session.channel.progress(f"saving {subject.label}")
            if lost := reload.outside_adapter(subject.model):
                self._result.warnings.append(
                    f"PEFT's save_pretrained leaves out {listed(lost)}, although they train. "
                    "Name their modules in modules_to_save."
                )
            scratch, kind = session.channel.scratch, session.device.kind
            try:
                self._found.saved.append(reload.save(subject, stem, scratch, session.hooks, kind))
            except reload.Unchecked as early:
                self._found.unsaved.append(early.check)

    def _export(self, named: dict[str, Subject], tokenizer: Any) -> None:
        parts: list[Check] = []
        for stem, subject in named.items():
            self.session.channel.progress(f"exporting {subject.label}")
            # What the user says about inputs is about the main model.
            settings = replace(self._settings, dynamic=(), texts=()) if parts else self._settings
            done = export(subject, stem, settings, self.session.channel.scratch, tokenizer)
            self._found.longest = self._found.longest or (None if parts else done.longest)
            parts.append(done.check)
            self._result.exports += [done.evidence] if done.evidence else []
        self._result.checks.append(combined("export", parts))

    def _leave(self) -> None:
        self._note_versions()
        self.session.leave(self._found)

    def _note_versions(self) -> None:
        for name in _LIBRARIES:
            if version := getattr(sys.modules.get(name), "__version__", None):
                self._found.versions[name] = str(version)
