"""Connects decoding to the hooks. Replay comes first, and gets the calls that are not decoding."""

from trainprobe.when_imported import when_imported
from trainprobe.worker.observe.watcher import Watcher
from trainprobe.worker.pace.generation.decoding import Decoder
from trainprobe.worker.pace.generation.huggingface import Generate


def install(watcher: Watcher) -> None:
    decoder = Decoder(watcher)
    watcher.hooks.run_module = decoder.run
    when_imported("transformers.generation.utils", Generate(watcher, decoder).patch)
