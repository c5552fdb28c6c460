"""`trainprobe calibrate`."""

from trainprobe.cli.options import command_for
from trainprobe.commands.calibrate.command import calibrate
from trainprobe.records.options import Typed, switch

command = command_for(
    calibrate,
    "Measure this machine's GPU into a file that --gpu can simulate anywhere.",
    output=Typed("FILE", "The .toml file to write.", "gpu.toml"),
    force=switch("--force", "Replace the file if it exists.", after="device"),
    quick=switch("--quick", "Take seconds, for rough figures."),
)
