"""Draws how far Muster is ahead, as an SVG picture."""

from collections.abc import Sequence
from math import log10
from xml.sax.saxutils import escape

from benchmarks.results import Comparison

LABELS, BARS, ROW, TOP = 370, 380, 22, 50
TICKS = (1, 2, 3, 5, 10, 20, 50, 100)


def draw(comparisons: Sequence[Comparison]) -> str:
    largest = max(max(*each.ratios(), each.target or 1) for each in comparisons)
    ticks = [tick for tick in TICKS if tick <= largest]
    bottom = TOP + ROW * len(comparisons)

    def x(ratio: float) -> float:
        return round(LABELS + BARS * log10(max(ratio, 1)) / log10(max(largest, 2)), 1)

    def text(left: float, top: float, words: str, anchor: str) -> str:
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}">{escape(words)}</text>'

    def line(left: float, top: float, right: float, end: float, colour: str) -> str:
        return f'<path d="M{left} {top}L{right} {end}" stroke="{colour}" stroke-width="2"/>'

    title = "Peer over Muster, on a log scale. Black: the range of the rounds. Red: the target."
    parts = ['<rect width="100%" height="100%" fill="white"/>', text(10, 18, title, "start")]
    for tick in ticks:
        parts += [
            line(x(tick), TOP, x(tick), bottom, "#eee"),
            text(x(tick), TOP - 6, str(tick), "middle"),
        ]
    for row, each in enumerate(comparisons):
        top, ratios = TOP + ROW * row, each.ratios()
        width = round(x(each.ratio()) - LABELS, 1)
        parts += [
            text(LABELS - 8, top + 15, f"{each.measure}, against {each.peer}", "end"),
            f'<rect x="{LABELS}" y="{top + 4}" width="{width}" height="14" fill="#7aa6d6"/>',
            line(x(min(ratios)), top + 11, x(max(ratios)), top + 11, "black"),
            text(LABELS + BARS + 45, top + 15, f"{each.ratio():.1f}", "end"),
        ]
        if each.target is not None:
            parts.append(line(x(each.target), top + 1, x(each.target), top + 21, "#c22"))
    size = f'width="{LABELS + BARS + 55}" height="{bottom + 10}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, *parts, "</svg>\n"])
