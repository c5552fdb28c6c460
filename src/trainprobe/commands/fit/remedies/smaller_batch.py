"""A smaller batch, with accumulation to make up for it."""

from trainprobe.commands.batch.command import cannot_shrink
from trainprobe.commands.fit.case import Case, Recipe, Tested
from trainprobe.commands.fit.knobs import Knob, batch_knobs
from trainprobe.commands.search.limits import Limits
from trainprobe.commands.search.search import search
from trainprobe.worker.jobs.flags import job_flags


def smaller_batch(case: Case) -> Tested | None:
    old = case.base.fit
    for knob in batch_knobs(case.trial, case.activity):
        if knob.size <= 1:
            if old.batch_size == 1:
                return None
            continue
        effective = knob.size + knob.size % 2  # an odd size has few divisors, or none
        limits = Limits(max=knob.size - 1, effective=effective)
        found = search(
            case.runner,
            case.trial,
            limits,
            epochs=case.epochs,
            resize=knob.turn,
            known=(knob.size, case.base),
        )
        if found.size and found.chosen:
            return Tested(_batch_wording(case, knob, found.size, effective), found.chosen)
        size = found.obstacle or 0
        fit = found.assessments[size].fit
        if found.limited_by == "memory" and fit.batch_size != old.batch_size:
            case.notes.append(f"A smaller batch cannot make it fit: {cannot_shrink(size, fit)}")
            return None
    case.notes.append(
        "No smaller batch could be tested. Mark the size with {batch} and run `trainprobe batch`."
    )
    return None


def _batch_wording(case: Case, knob: Knob, size: int, effective: int) -> str:
    text, steps = knob.wording.replace("{batch}", str(size)), effective // size
    activity = case.activity
    if not (activity.optimizers or activity.backwards):
        return f"{text}."
    if flags := job_flags(case.trial.target):
        text += f" --accumulate {steps * flags.accumulate}"
    elif activity.updates and activity.backwards >= 2 * activity.updates:
        text += f", and accumulate gradients over {steps} times as many batches"
    else:
        text += f", and accumulate gradients over {steps} batches"
    return text + (f" ({effective} samples, not {knob.size})." if effective != knob.size else ".")


RECIPE = Recipe(smaller_batch, order=50)
