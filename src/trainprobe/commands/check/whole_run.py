"""The checks that need the whole run: `data`, `program` and `learning`."""

import os
import re
from typing import Any

from trainprobe.commands.check.following import Ending, follow
from trainprobe.records.check_trials import Followed, Train, Trained
from trainprobe.records.checks import Check, DataRead, Evidence, combined
from trainprobe.records.record import Record
from trainprobe.records.trial import Trial
from trainprobe.records.wording import count, listed
from trainprobe.runner.runner import Runner
from trainprobe.worker.launch.frames import is_user_file

_NAMES = ("data", "program", "learning")
_FOR_SCRIPTS = {
    "data": "A Job makes its own batches, so there is no data set to read.",
    "program": "A Job runs in trainprobe's own loop, so there is no script to take to its end.",
}
_MOST_FAULTS = 3
_LONGER = "--thorough gives it longer, up to --timeout."
_FRAME = re.compile(r'  File "(.*)", line (\d+)')
_FIXES = (
    (
        r"more than 1 (value per channel|spatial)",
        " A last batch of one does that: pass drop_last=True to the training loader.",
    ),
    (r"[Pp]ickl", " Save state_dict(), or replace the lambda or local function by a class."),
    (r"Parent directory", " Make the folder first, with os.makedirs()."),
    (r"device type tensor to numpy", " Call .cpu() first."),
    (
        r"shape '.*' is invalid|must match the size|to match target|target size",
        " If that is the last batch, take the size from the batch, or pass drop_last=True.",
    ),
)


def check_whole_run(
    runner: Runner,
    trial: Trial[Train],
    first: Record[Trained],
    trained: Trained,
    answers: dict[str, Check],
    records: list[Record[Any]],
) -> dict[str, Check]:
    """`first` is the run with real values. Adds to the evidence, and its own run to `records`."""
    chosen, result = [name for name in _NAMES if name in trial.task.checks], trained.result
    is_sound = "update" in answers
    if trial.target.kind == "job":
        checks = {name: Check(name, "skip", why) for name, why in _FOR_SCRIPTS.items()}
        checks |= {"learning": combined("learning", trained.learning)} if trained.learning else {}
        return checks if is_sound else {}
    has_data = trained.has_loader or trained.has_model
    may_be_the_data = has_data and (first.ending == "raised" or trained.concluded)
    if not (chosen if is_sound else "data" in chosen and may_be_the_data and not first.is_our_bug):
        return {}
    ending = follow(runner, trial, trained, to_the_end=is_sound)
    records.append(ending.record)
    data = _data(ending, result) if "data" in chosen else None
    if not is_sound:  # the data is worth a word only if it explains the failure
        if data is None or data.status != "fail":
            return {}
        result.reason, result.incomplete_reasons, result.timed_out = "", [], []
        return {"data": data}
    checks = {"data": data} if data else {}
    if "program" in chosen:
        checks["program"] = _program(trial, ending, first if trained.crashed_late else None, result)
    if "learning" in chosen:
        checks["learning"] = _learning(ending, trained)
    return checks


def _data(ending: Ending, result: Evidence) -> Check:
    found = ending.found
    result.data = found.data
    result.warnings += found.data_warnings
    if faults := [*found.data_faults, *filter(None, [ending.data_fault])]:
        return Check("data", "fail", " ".join(faults[:_MOST_FAULTS]))
    if found.unread:
        result.timed_out.append("data")
        return Check("data", "skip", f"No batch of {listed(found.unread)} came in time. {_LONGER}")
    is_whole = ending.record.ending == "finished"
    if not found.data:
        return _hand_made(found, is_whole, result)
    shares = listed([_share(each) for each in found.data], 6)
    detail = (
        f"Read {shares}. All load and collate, with finite values, and labels and ids in range."
    )
    if partial := [each for each in found.data if each.read != each.samples]:
        result.incomplete_reasons.append(f"read {listed([_share(each) for each in partial], 2)}")
        detail += " --thorough reads them all."
    if found.untried:
        untried = count(found.untried, "batch")
        detail += f" The run was too thin to try {untried} with unusual values on the model."
    if not (is_whole or ending.is_crash):
        detail += " Data that the program opens after the point that it got to was not read."
    return Check("data", "pass", detail)


def _hand_made(found: Followed, is_whole: bool, result: Evidence) -> Check:
    if not found.batches_checked and not is_whole:
        return Check("data", "skip", "The second run of the program did not get to its data.")
    if not found.batches_checked:
        return Check("data", "skip", "The program read no DataLoader, and gave no model a batch.")
    detail = (
        f"There is no DataLoader, so the inputs of {count(found.batches_checked, 'model call')} "
        "were checked as the program made them: finite, with labels and ids in range."
    )
    if found.activity.shortened or not is_whole:
        result.incomplete_reasons.append("saw only the batches of the steps that ran")
        detail += " --thorough runs every step."
    return Check("data", "pass", detail)


def _share(data: DataRead) -> str:
    what = "sample" if data.role == "other" else f"{data.role} sample"
    if data.read == data.samples:
        return f"all {count(data.read, what)}"
    if not data.samples:
        return f"the first {count(data.read, what)}"
    share = data.read / data.samples
    percent = f"{min(share, 0.99):.0%}" if share >= 0.01 else "under 1%"
    return f"{data.read:,} of {count(data.samples, what)} ({percent})"


def _program(
    trial: Trial[Any], ending: Ending, crashed: Record[Any] | None, result: Evidence
) -> Check:
    """`crashed` is the run with real values, if that already failed."""
    record, found = ending.record, ending.found
    shown = {text.partition(": ")[2][:40] for text in result.warnings}
    result.warnings += [
        text for text in found.warnings if text.partition(": ")[2][:40] not in shown
    ]
    if crashed or ending.is_crash:
        record = crashed or record
        result.traceback, result.output = trial.traceback_of(record), record.output
        if crashed:
            return Check(
                "program", "fail", _crash(record, f"After {count(result.updates, 'update')}")
            )
        return Check("program", "fail", _crash(record, _moment(found)))
    if ending.is_late:
        result.timed_out.append("program")
        return Check("program", "skip", f"It ran out of time {_how_far(found)}. {_LONGER}")
    if record.ending != "finished":
        result.incomplete_reasons.append("the program was not taken to its end")
        return Check("program", "skip", ending.doubt or record.detail)
    activity = found.activity
    met = [
        *(["evaluation"] * any(not loop.trains for loop in activity.loops)),
        *([count(activity.saves_seen, "save")] * bool(activity.saves_seen)),
    ]
    detail = f"It ran to its end{f', with {listed(met)}' if met else ''}"
    if not activity.shortened:
        return Check(
            "program", "pass", f"{detail}, through all {count(activity.updates, 'update')}."
        )
    total = f" of {'about ' * activity.is_count_rough}{found.steps:,}" if found.steps else ""
    result.incomplete_reasons.append(f"ran {activity.updates:,}{total} updates")
    unrun = listed([str(branch) for branch in activity.branches if not branch.is_harmless], 6)
    detail += f", thinned to {activity.updates:,}{total} updates."
    detail += f" {unrun} never ran." if unrun else ""
    return Check("program", "pass", f"{detail} --thorough runs them all.")


def _moment(found: Followed) -> str:
    activity = found.activity
    if found.crash and found.crash.fed:
        return "On a batch that was brought forward for its unusual values"
    if activity.is_in_short_batch:
        return "In an epoch's short last batch"
    return f"After {count(activity.position.step, 'update')}"


def _crash(record: Record[Any], moment: str) -> str:
    text = record.detail.rstrip(".")
    lines = [line for line in record.traceback.splitlines() if line.startswith('  File "')]
    own = [match for line in lines if (match := _FRAME.match(line)) and is_user_file(match[1])]
    place = f" at {os.path.basename(own[-1][1])}:{own[-1][2]}" if own else ""
    fix = next((fix for pattern, fix in _FIXES if re.search(pattern, record.traceback)), "")
    return f"{moment}{place}: {text[:1].lower()}{text[1:]}.{fix}"


def _how_far(found: Followed) -> str:
    place = f", at {found.activity.stopped_at}" if found.activity.stopped_at else ""
    return f"after {count(found.activity.updates, 'update')}{place}"


def _learning(ending: Ending, trained: Trained) -> Check:
    found, result = ending.found, trained.result
    result.learning_rates = found.rates
    parts = list({part.detail: part for part in (*found.learning, *trained.learning)}.values())
    if ending.record.ending != "finished":
        result.timed_out += ["learning"] * (ending.is_late and not found.steps)
        if not found.activity.updates:
            parts.append(Check("learning", "skip", "Its schedule could not be followed."))
    if not trained.learning:
        parts.append(Check("learning", "skip", "It did not get to train on one batch."))
    return combined("learning", parts)
