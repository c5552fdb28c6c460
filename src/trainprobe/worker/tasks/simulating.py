"""What a run on the virtual GPU has besides the device: its clock, its tools and replay."""

from trainprobe.gpu.device import ends
from trainprobe.records.trial import Trial
from trainprobe.worker.channel import Channel
from trainprobe.worker.devices import management, program_time
from trainprobe.worker.devices.predicted_clock import PredictedClock
from trainprobe.worker.observe.watcher import Watcher
from trainprobe.worker.pace.generation import install as generation
from trainprobe.worker.pace.replay import install as replay


def install(trial: Trial, watcher: Watcher, channel: Channel) -> None:
    assert isinstance(watcher.device.clock, PredictedClock)
    ends.set_end(trial.pace.guess)
    program_time.serve(watcher.device.clock)
    if trial.disguise == "cuda":
        management.serve(channel.scratch)
    if trial.values == "fast" and trial.gpu and trial.gpu.count == 1:  # replay knows one ledger
        watcher.replays = True
        replay.install(watcher)
        generation.install(watcher)
