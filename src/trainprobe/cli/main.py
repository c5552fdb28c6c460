"""The `trainprobe` command, and the one place where errors become exit statuses."""

import os
import sys
from typing import Annotated, Any

import typer

from trainprobe.cli import batch, bench, calibrate, check, fit, gpus, plan, report
from trainprobe.cli.defaults import WithDefaults
from trainprobe.errors import UsageError
from trainprobe.version import __version__

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


class _Command(WithDefaults):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Without the brackets that typer puts around an argument's own words."""
        return ["[OPTIONS]", *(p.metavar or "" for p in self.params if p.opts[0][0] != "-")]

    def get_short_help_str(self, limit: int = 45) -> str:
        """The whole first sentence, which typer would cut short."""
        return super().get_short_help_str(200)


# Parsing stops at the target: what follows it is the target's own.
_TAKES_TARGET = {"allow_interspersed_args": False, "ignore_unknown_options": True}
for _module in (fit, batch, plan, check, bench, report, gpus, calibrate):
    _name = _module.__name__.rpartition(".")[2]
    _settings = {} if _module in (report, gpus, calibrate) else _TAKES_TARGET
    app.command(_name, cls=_Command, context_settings=_settings)(_module.command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"trainprobe {__version__}")
        raise typer.Exit


@app.callback(no_args_is_help=True)
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """The pre-flight check for PyTorch training, with or without a GPU.

    Exit status: 0 yes, 1 no, 2 wrong usage, 3 cannot tell.
    """


def main() -> None:
    try:
        app(prog_name="trainprobe")
    except UsageError as error:
        print(f"trainprobe: {error}", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
