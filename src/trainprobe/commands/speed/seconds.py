"""Times that are known to within a range."""

from dataclasses import dataclass

_DRIFT = 0.05  # the least that a machine is taken to differ from one run to the next


@dataclass(frozen=True)
class Seconds:
    low: float = 0.0
    likely: float = 0.0
    high: float = 0.0

    @staticmethod
    def measured(seconds: float) -> "Seconds":
        return Seconds(1 - _DRIFT, 1, 1 + _DRIFT) * max(seconds, 0)

    def __add__(self, other: "Seconds") -> "Seconds":
        return Seconds(self.low + other.low, self.likely + other.likely, self.high + other.high)

    def __mul__(self, factor: float) -> "Seconds":
        return Seconds(self.low * factor, self.likely * factor, self.high * factor)

    def beyond(self, other: "Seconds") -> "Seconds":
        """What must be added to `other` to reach this, end by end."""
        gaps = self.low - other.low, self.likely - other.likely, self.high - other.high
        return Seconds(*(max(gap, 0) for gap in gaps))

    def at_least(self, other: "Seconds") -> "Seconds":
        return other + self.beyond(other)


class Parts(dict[str, Seconds]):
    """Time by what it is spent on."""

    def __missing__(self, name: str) -> Seconds:
        return Seconds()

    def __add__(self, other: "Parts") -> "Parts":
        return Parts({name: self[name] + other[name] for name in self | other})

    def __mul__(self, factor: float) -> "Parts":
        return Parts({name: seconds * factor for name, seconds in self.items()})

    def without(self, *names: str) -> "Parts":
        return Parts({name: seconds for name, seconds in self.items() if name not in names})

    @property
    def total(self) -> Seconds:
        return sum(self.values(), Seconds())
