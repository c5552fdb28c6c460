"""Lets the public functions use the tests' shared runner, as `_caller=Sharing(runner)`."""

from contextlib import nullcontext

from trainprobe.commands.options.entry import Caller


class Sharing(Caller):
    def __init__(self, runner):
        self._runner = runner

    def runner(self):
        return nullcontext(self._runner)
