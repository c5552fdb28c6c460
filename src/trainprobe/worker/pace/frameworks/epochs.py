"""A trainer library's epoch loop, paced as the user's own `for` loops are."""

import math
from collections.abc import Callable

from trainprobe.worker.observe.watcher import Watcher
from trainprobe.worker.pace.passes import Pass


class Epochs:
    def __init__(self, watcher: Watcher) -> None:
        self._activity = watcher.activity
        self._pacer = watcher.pacer
        self._pass = self._pacer.begin(Pass("for", watcher.places.site(), None))
        self._pass.in_body = True

    @property
    def cut(self) -> bool:
        """Whether their time is up, so that only the last is still to be run."""
        return self._pass.cut

    def announce(self, epochs: float | None, evaluations: int | None, saves: int | None) -> None:
        """State what a real run would do."""
        self._pass.length = None if epochs is None else math.ceil(epochs)
        activity = self._activity
        activity.epochs, activity.evaluations, activity.saves = epochs, evaluations, saves

    def loaders(self) -> list[Pass]:
        """Those being read now, oldest first."""
        return [p for p in self._pacer.open if p.kind == "loader" and self._is_inside(p)]

    def extend(self, loaders: list[Pass], wants_more: Callable[[], bool]) -> bool:
        """Keep loaders going after their cut. True once they have shown their largest batches."""
        for loader in loaders:
            loader.wants_more = wants_more
        cut = [loader for loader in loaders if loader.cut]
        return bool(cut) and all(loader.extras for loader in cut)

    def close(self, loaders: list[Pass]) -> None:
        """The library has left these, perhaps without reading them to their end."""
        for loader in loaders:
            if loader in self._pacer.open:
                self._pacer.lap(loader)
                self._pacer.end(loader)

    def lap(self) -> None:
        self.close(self.loaders())
        if self._pacer.lap(self._pass) and not self.cut:
            self._pacer.should_cut(self._pass)

    def end(self) -> None:
        self.close(self.loaders())
        self._pacer.end(self._pass)

    def _is_inside(self, inner: Pass | None) -> bool:
        while inner is not None and inner is not self._pass:
            inner = inner.parent
        return inner is not None
