"""Where the allocator differs from the real run's while calls are being skipped.

Taking and freeing hundreds of blocks would cost more than all the rest of a skipped step. So what
a skipped forward pass saved is only owed, and gradients that the program cleared are kept as
spares for the next backward pass. `settle` makes the allocator exact again, and happens before
anything is recorded and whenever memory goes above what has been seen.
"""

import sys
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import starmap
from operator import attrgetter, is_
from typing import Any

import torch

from trainprobe.gpu.device import values
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.ledger import Held
from trainprobe.gpu.device.tensors import Buffer, buffer_of, is_virtual, storage_of

Block = tuple[int, str]  # its requested size, and the module that asked for it

_grad = attrgetter("grad")
_set_grad = vars(torch._C.TensorBase)["grad"].__set__
_use_count = torch._C._storage_Use_Count
_OURS = 2  # references to a spare: the list's, and that of the call that counts them
_saved: "weakref.WeakSet[Saved]" = weakref.WeakSet()
_spares: "weakref.WeakSet[Spares]" = weakref.WeakSet()


def rounded(size: int) -> int:
    return (size + 511) & -512


def users(tensor: torch.Tensor) -> int:
    """How many tensors share its storage."""
    return _use_count(storage_of(tensor)._cdata) - 1


def refresh() -> None:
    """Notice which gradients the program has cleared."""
    for spares in _spares:
        spares.look()


def settle() -> None:
    ledger = card.ledger
    ledger.review = None
    try:
        for spares in _spares:
            spares.release()
        for saved in list(_saved):
            saved.take()
    finally:
        ledger.review = _review if _spares or _saved else None


def _review(size: int) -> None:
    ledger = card.ledger
    refresh()
    if ledger.held + ledger.owed + size > ledger.verified + ledger.verified // 300:
        settle()


def _owe(nbytes: int, site: Any) -> None:
    ledger = card.ledger
    ledger.review, ledger.settle, ledger.refresh = _review, settle, refresh
    ledger.owed += nbytes
    ledger.by_site[site] = ledger.by_site.get(site, 0) + nbytes


class Saved:
    """What a skipped call's graph holds, until its backward pass or its death."""

    def __init__(self, blocks: list[Block], nbytes: int, share: float) -> None:
        self._blocks, self._share = blocks, share
        self._site = card.ledger.where()[0]
        self.nbytes = self._owed = int(nbytes * share)
        self._held: list[Held] = []
        _owe(self._owed, self._site)
        _saved.add(self)

    def take(self) -> None:
        self.release()
        for size, module in self._blocks:
            size = max(int(size * self._share), 1)
            self._held.append(card.ledger.take(size, 0, "activations", (self._site, module)))

    def release(self) -> None:
        if self._owed:
            card.ledger.owed -= self._owed
            card.ledger.by_site[self._site] -= self._owed
            self._owed = 0
        _saved.discard(self)
        while self._held:
            card.ledger.give_back(self._held.pop())

    __del__ = release


class Spares:
    """The gradients that a backward pass left, to be given to their weights again."""

    def __init__(self, weights: Sequence[torch.Tensor], since: int) -> None:
        """Memory from before the tick `since`, such as DDP's buckets, is not theirs to free."""
        self._weights = [weight for weight in weights if weight.grad is not None]
        self._grads: list[Any] = list(map(_grad, self._weights))
        owned = (i for i in range(len(self._grads)) if self._is_newer(i, since))
        self._users = {position: users(self._stored(position)) for position in owned}
        self._ends = [*self._users][:1] + [*self._users][-1:]
        self._end_storages = self._storages()
        self._attached: list[bool] = []  # empty when all are
        self._loose: tuple[object, int] = None, 0  # the bytes of those cleared, when last counted
        self._site = card.ledger.where()[0]
        self._owed = 0
        self._released = self._is_all_cleared = False
        _owe(0, self._site)
        _spares.add(self)

    @property
    def are_cleared(self) -> bool:
        return bool(self._attached)

    def look(self) -> None:
        if self._stay_cleared():
            return
        attached = list(map(is_, map(_grad, self._weights), self._grads))
        self._is_all_cleared = bool(attached) and not any(attached)
        self._attached = [] if all(attached) else attached
        if self._attached and (state := (attached, self._holders())) != self._loose[0]:
            self._loose = state, sum(rounded(buffer.nbytes) for buffer in self._unused())
        self._owe(-self._loose[1] if self._attached else 0)

    def release(self) -> None:
        """Give back the memory of those that are cleared. The tensors stay."""
        self._is_all_cleared = False
        self.look()
        for buffer in self._unused() if self._attached else ():
            assert buffer.held is not None
            card.ledger.give_back(buffer.held)
            buffer.held, self._released = None, True
        self._loose = None, 0
        self._owe(0)

    def attach(self) -> None:
        if not self._attached:
            return
        if self._holders() != (_OURS * len(self._grads), *map(self._users.get, self._ends)):
            self._replace_shared()
        pairs: Iterable[tuple[Any, Any]] = zip(self._weights, self._grads, strict=True)
        if not self._stay_cleared():
            pairs = [(weight, grad) for weight, grad in pairs if weight.grad is None]
        deque(starmap(_set_grad, pairs), maxlen=0)
        self._attached, self._is_all_cleared = [], False
        self._owe(0)
        if self._released:
            self._released, self._loose = False, (None, 0)
            for buffer in (buffer_of(self._stored(position)) for position in self._users):
                buffer.held = buffer.held or card.ledger.take(buffer.nbytes, 0, "gradients")

    def __del__(self) -> None:
        self._owe(0)

    def _stay_cleared(self) -> bool:
        """Only a backward pass gives them back, and it looks again."""
        return self._is_all_cleared and self._weights[0].grad is None is self._weights[-1].grad

    def _owe(self, nbytes: int) -> None:
        if nbytes != self._owed:
            _owe(nbytes - self._owed, self._site)
            self._owed = nbytes

    def _stored(self, position: int) -> Any:
        return getattr(self._grads[position], "_local_tensor", self._grads[position])

    def _storages(self) -> list[Any]:
        return [storage_of(self._stored(position)) for position in self._ends]

    def _is_newer(self, position: int, tick: int) -> bool:
        tensor = self._stored(position)
        held = buffer_of(tensor).held if is_virtual(tensor) else None
        return held is not None and held[1].born > tick

    def _holders(self) -> tuple[int, ...]:
        """Changes when the program takes hold of them, or of views of the first or the last."""
        views = [_use_count(storage._cdata) - 1 for storage in self._end_storages]
        return sum(map(sys.getrefcount, self._grads)), *views

    def _is_shared(self, position: int) -> bool:
        is_viewed = users(self._stored(position)) > self._users[position]
        return is_viewed or sys.getrefcount(self._grads[position]) > _OURS

    def _unused(self) -> set[Buffer]:
        """The memory that nobody but this object keeps alive."""
        buffers = {position: buffer_of(self._stored(position)) for position in self._users}
        used = {b for i, b in buffers.items() if self._attached[i] or self._is_shared(i)}
        return {buffer for buffer in buffers.values() if buffer.held is not None} - used

    def _replace_shared(self) -> None:
        """A gradient that the program has kept is its own, and the weight needs another."""
        self._owe(0)
        for position in self._users:
            if not self._attached[position] and self._is_shared(position):
                self._grads[position] = torch.empty_like(self._grads[position])
                self._users[position] = users(self._stored(position))
                values.forget(self._stored(position))
        self._loose, self._end_storages = (None, 0), self._storages()
