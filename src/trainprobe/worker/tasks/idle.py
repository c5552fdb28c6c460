"""The task that does nothing, so that a server has its imports behind it."""

from trainprobe.records.record import Record
from trainprobe.records.trial import Idle, Trial
from trainprobe.worker.channel import Channel


def idle(trial: Trial[Idle], channel: Channel) -> Record[None]:
    return Record()
