"""Asks bench's question on the shared runner, with the shortest timing."""

from trainprobe.commands.bench.command import answer, make_order, make_question, make_trials
from trainprobe.commands.options.setup import Where


def ask(runner, target, inputs=(), *, gpu=None, tolerance=0.01, timeout=120, **order):
    where = Where(gpu, None if gpu else "cpu", timeout=timeout)
    trials = make_trials(target, inputs, (), make_order(duration=0.001, **order), where)
    return answer(runner, make_question(trials, tolerance))


def by_mode(result):
    return {row.mode: row for row in result.rows}
