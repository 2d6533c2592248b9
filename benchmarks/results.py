"""How two sides' measurements become a ratio, and how that is shown."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.common import print_table


def spread(values: Sequence[float], digits: int = 3) -> str:
    """The median, and the range."""
    low, median, high = (
        f"{value:#.{digits}g}".rstrip(".")
        for value in (min(values), statistics.median(values), max(values))
    )
    return median if len(values) == 1 else f"{median} ({low} to {high})"


@dataclass(frozen=True)
class Comparison:
    """Each side has a value for each round, and less is better."""

    measure: str
    unit: str
    peer: str
    peer_values: Sequence[float]
    own_values: Sequence[float]
    #: The least `peer / own` that is aimed for.
    target: float | None = None

    def ratios(self) -> list[float]:
        """The two values of a round were measured close together, so they share its noise."""
        return [peer / own for peer, own in zip(self.peer_values, self.own_values, strict=True)]

    def ratio(self) -> float:
        return statistics.median(self.ratios())

    def row(self) -> list[str]:
        verdict = ""
        if self.target is not None:
            verdict = f"{self.target:.3g}" + ("" if self.ratio() >= self.target else ", missed")
        return [
            f"{self.measure} ({self.unit})",
            f"{self.peer}: {statistics.median(self.peer_values):#.3g}".rstrip("."),
            f"{statistics.median(self.own_values):#.3g}".rstrip("."),
            spread(self.ratios()),
            verdict,
        ]


def print_comparisons(comparisons: Sequence[Comparison]) -> None:
    print_table(
        ["", "Peer", "Muster", "Peer over Muster", "Target"],
        [comparison.row() for comparison in comparisons],
    )
