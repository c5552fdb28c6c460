"""Keeping a program's output within bounds."""

_HEAD = 32 * 1024
_TAIL = 224 * 1024


class Output:
    """The start and the end of a text that may be endless."""

    def __init__(self) -> None:
        self._head = ""
        self._tail = ""
        self._dropped = 0

    def add(self, text: str) -> None:
        room = _HEAD - len(self._head)
        self._head += text[:room]
        self._tail += text[room:]
        self._dropped += max(0, len(self._tail) - _TAIL)
        self._tail = self._tail[-_TAIL:]

    def text(self) -> str:
        gap = f"\n[... {self._dropped:,} characters left out ...]\n" if self._dropped else ""
        return self._head + gap + self._tail
