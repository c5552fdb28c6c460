"""The public functions, which the package imports when one is first asked for."""

from trainprobe.commands.batch.command import batch
from trainprobe.commands.bench.command import bench
from trainprobe.commands.calibrate.command import calibrate
from trainprobe.commands.check.command import check
from trainprobe.commands.fit.command import fit
from trainprobe.commands.plan.command import plan
from trainprobe.commands.report.command import report
from trainprobe.gpu.catalogue.cards import all_gpus as gpus

__all__ = ["batch", "bench", "calibrate", "check", "fit", "gpus", "plan", "report"]
