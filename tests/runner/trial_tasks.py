"""Tasks for the runner's tests. Workers find this file through PYTHONPATH."""

import threading

from trainprobe.errors import UsageError
from trainprobe.records.record import Record
from trainprobe.worker.launch.run import run_target

channel = None  # for scripts that act as a task's hooks would


def launch(trial, given):
    global channel
    channel = given
    outcome = run_target(trial.target)
    return outcome.record()


def finish_in_thread(trial, channel):
    channel.progress("one")
    channel.progress("two")
    print("unfinished line", end="")
    threading.Thread(
        target=channel.finish, args=[Record("stopped", findings=trial.task.options)]
    ).start()
    threading.Event().wait()


def refuse(trial, channel):
    raise UsageError("no such model")


def break_down(trial, channel):
    return {}["missing"]
