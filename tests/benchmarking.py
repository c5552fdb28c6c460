"""Asks bench's question on the shared runner, with the shortest timing."""

from sharing import Sharing

from trainprobe import bench


def ask(runner, target, inputs=(), *, gpu=None, timeout=120, **options):
    where = {"gpu": gpu} if gpu else {"device": "cpu"}
    options |= {"duration": 0.001, "timeout": timeout, **where}
    return bench(target, inputs, **options, _caller=Sharing(runner))


def by_mode(result):
    return {row.mode: row for row in result.rows}
