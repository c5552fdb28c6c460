"""Streams and events. Work is never pending, but each stream has its own pool of memory."""

import itertools
from typing import Any

import torch

from trainprobe.gpu.device.card import card

_ids = itertools.count(1)


class Event:
    """Its time is when the device would get to it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.device = card.device
        self._stream = 0
        self._operators = card.calls()
        self._waiting: list[Any] = []
        self._time = 0.0

    def record(self, stream: "Stream | None" = None) -> None:
        self._stream = card.thread.stream if stream is None else stream.stream_id
        card.on_event()
        card.clock.follow(card.sequence)
        self._time = card.clock.finish()
        self._operators = card.calls()
        self._waiting = card.ledger.allocator.pending()

    def wait(self, stream: "Stream | None" = None) -> None:
        pass

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        """Blocks freed before the event are safe now. Later ones are if nothing has run since."""
        card.on_event()
        card.clock.host = max(card.clock.host, self._time)
        card.ledger.allocator.complete(self._waiting)
        if self._operators == card.calls():
            card.ledger.allocator.complete_events(self._stream)

    def elapsed_time(self, end: "Event") -> float:
        return (end._time - self._time) * 1000


class Stream:
    def __init__(self, device: Any = None, priority: int = 0, **identity: Any) -> None:
        self.device = card.device
        self.device_index = card.device.index
        self.priority = priority
        self.stream_id: int = identity["stream_id"] if "stream_id" in identity else next(_ids)
        self.cuda_stream = self.stream_id
        self._before: list[int] = []

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        card.ledger.allocator.complete_events(self.stream_id)
        card.on_wait()

    def is_capturing(self) -> bool:
        return False

    def __enter__(self) -> "Stream":
        self._before.append(card.thread.stream)
        card.thread.stream = self.stream_id
        return self

    def __exit__(self, *error: object) -> None:
        card.thread.stream = self._before.pop()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.stream_id == self.stream_id

    def __hash__(self) -> int:
        return self.stream_id


def current_stream(device: Any = None) -> Stream:
    return Stream(stream_id=card.thread.stream)


def default_stream(device: Any = None) -> Stream:
    return Stream(stream_id=0)


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        card.thread.stream = stream.stream_id


def use(stream: Stream | None) -> Stream:
    """The context manager that torch.cuda.stream() returns."""
    return current_stream() if stream is None else Stream(stream_id=stream.stream_id)


def replace_generic_classes() -> None:
    """torch.Stream and torch.Event serve whichever accelerator there is."""
    vars(torch).update(Stream=Stream, Event=Event)
