"""A contest on a real device: the reference, each mode's accuracy and memory, then the rounds."""

from contextlib import ExitStack, closing
from functools import partial

import torch

from trainprobe.records.bench_trials import REFERENCE, Contest
from trainprobe.records.modes import STRICT
from trainprobe.worker.nesting import tensors_in
from trainprobe.worker.tasks.bench import accuracy, costs
from trainprobe.worker.tasks.bench.accuracy import Outputs
from trainprobe.worker.tasks.bench.session import Session
from trainprobe.worker.tasks.bench.switches import Lane
from trainprobe.worker.tasks.bench.timer import Stopwatch, interleave
from trainprobe.worker.tasks.bench.workload import Workload

_REPEATABLE = 1e-4  # two strict passes differ by less, unless the model draws random numbers


def measure(session: Session, workload: Workload, contest: Contest) -> None:
    """Fill in the contest's timings."""
    if any(timing.mode.compile for timing in contest.timings):
        torch.compiler.reset()  # every entry that earlier contests left is a guard to check
    reference = _reference(session, workload, contest)
    with ExitStack() as lanes:
        entrants = []
        for position, timing in enumerate(contest.timings):
            if timing.status == "ok":
                entrant = _Entrant(session, workload, contest, position)
                lanes.callback(entrant.lane.close)
                entrants += [entrant] if entrant.qualify(reference) else []
        session.channel.progress(f"{contest.case}, batch {contest.batch_size}: timing")
        turns = [entrant.turn for entrant in entrants]
        times = interleave(turns, session.order.seconds, session.seconds_left())
    for entrant, seconds in zip(entrants, times, strict=True):
        entrant.timing.seconds = seconds


class _Entrant:
    def __init__(self, session: Session, workload: Workload, contest: Contest, position: int):
        self.timing = contest.timings[position]
        self.lane = Lane(self.timing.mode, own_thread=session.kind == "cuda")
        self._session, self._workload = session, workload
        self._blame = partial(session.blame, contest, position)
        self._label = f"{contest.case}, batch {contest.batch_size}: {self.timing.mode.name}"

    def qualify(self, reference: Outputs | None) -> bool:
        """Warm up and take the untimed figures. False if the mode cannot be timed."""
        self._session.channel.progress(self._label)
        self._blame()
        work = partial(self.lane.run, partial(self._qualify, reference))
        return bool(self._session.attempt(self.timing, work))

    def turn(self) -> float | None:
        self._blame()
        return self._session.attempt(self.timing, partial(self.lane.run, self._block))

    def _block(self) -> float:
        self._workload.arrange(self.timing.mode)
        return self._watch.block() / self._workload.batches

    def _qualify(self, reference: Outputs | None) -> bool:
        session, workload, timing = self._session, self._workload, self.timing
        workload.arrange(timing.mode, afresh=True)
        self._state = state = workload.state_for(timing.mode)
        self._watch = Stopwatch(partial(workload.run, state), session.clock, session.order.seconds)
        timing.first_seconds = self._watch.first() / workload.batches
        trains = workload.step == "training"
        updates = workload.settle(state) and (not trains or accuracy.has_finite_update(workload))
        if updates:
            self._watch.warm_up()
            timing.peak_bytes = costs.peak_bytes(workload, state, session.device)
        workload.arrange(timing.mode, afresh=True)
        outputs = accuracy.outputs_of(workload, state)
        if not accuracy.is_finite(outputs, outputs if reference is None else reference):
            self._reject(self._first_bad_layer())
            return not trains  # its steps would spoil the weights that every mode shares
        if not updates:
            self._reject("Its loss, gradients or updated weights are not finite.")
            return False
        self._score(outputs, reference)
        return True

    def _score(self, outputs: Outputs, reference: Outputs | None) -> None:
        timing = self.timing
        if reference and (gap := accuracy.difference(outputs, reference)):
            timing.error, timing.absolute_error = gap
        elif reference:
            timing.note = f"{timing.note} Its outputs do not line up with fp32's.".strip()

    def _first_bad_layer(self) -> str:
        workload = self._workload
        workload.arrange(self.timing.mode, afresh=True)
        self._state.model, timed = workload.model, self._state.model  # hooks would recompile
        run = partial(accuracy.outputs_of, workload, self._state)
        layer = accuracy.watch_layers(workload.model, run).first_bad
        self._state.model = timed
        return f"Values are first non-finite in {layer or 'the output'}."

    def _reject(self, why: str) -> None:
        self.timing.status, self.timing.note = "non-finite", f"{self.timing.note} {why}".strip()


def _reference(session: Session, workload: Workload, contest: Contest) -> Outputs | None:
    """Strict fp32's outputs. Without them no error is known, and a warning says why."""
    timing = session.entry(contest, REFERENCE, STRICT)
    outputs = None
    if timing.status == "ok":
        session.blame(contest, REFERENCE)
        with closing(Lane(STRICT, own_thread=session.kind == "cuda")) as lane:
            study = partial(_study, session, workload, contest)
            outputs = session.attempt(timing, partial(lane.run, study))
    if not outputs:
        why = timing.note or "It returns no numbers to compare."
        session.findings.warnings.append(
            f"No error is known for {contest.case} at batch {contest.batch_size}, since strict "
            f"fp32 gave no reference. {why}"
        )
    return outputs


def _study(session: Session, workload: Workload, contest: Contest) -> Outputs:
    state, warnings = workload.state_for(STRICT), session.findings.warnings

    def outputs(seed: int) -> Outputs:
        workload.arrange(STRICT, afresh=True)
        return accuracy.outputs_of(workload, state, seed)

    reference, again = outputs(0), []
    layers = accuracy.watch_layers(workload.model, lambda: again.extend(outputs(1)))
    contest.largest_activation, contest.largest_layer = layers.largest, layers.largest_name
    contest.flops = costs.count_flops(workload.model, partial(workload.forward, state))
    gap = accuracy.difference(again, reference)
    if gap and gap[0] > _REPEATABLE:
        warnings.append(
            f"{contest.case} draws random numbers, so errors may include their effect even "
            "under the one seed that every mode gets."
        )
    if layers.narrow:
        warnings.append(f"{contest.case} chooses 16 bits by itself, so its fp32 is not strict.")
    if session.kind != "cpu" and _stays_on_host(workload, workload.forward(state)):
        warnings.append(f"{contest.case} has no tensor on {session.kind}; it may run on the CPU.")
    return reference


def _stays_on_host(workload: Workload, result: object) -> bool:
    return all(tensor.is_cpu for tensor in (*workload.resident(), *tensors_in(result)))
