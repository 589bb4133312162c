"""Draws the refit times in a results file as refit.svg and sweep.svg.

python -m benchmarks.plot build/bench/results.json docs
"""

import argparse
import json
import math
from html import escape
from pathlib import Path
from typing import Any

OURS, OTHERS = ("#9ecae1", "#08519c"), ("#d9d9d9", "#636363")
# The colour and the dashes of the sweep's lines, in the order of its methods.
LINES = (("#08519c", "none"), ("#4292c6", "6 4"), ("#636363", "none"))

# Each method's Sample, as it is in a results file.
Methods = dict[str, dict[str, Any]]


def write(rows: dict[str, Any], folder: Path) -> None:
    """Whichever of the two plots the rows of a results file have figures for."""
    measured = {name: row["measured"] for name, row in rows.items()}
    methods: Methods = {}
    # modelexpress is in all three, so the bar is that of the last.
    for run in (measured[name] for name in ("peers", "sparse", "dense") if name in measured):
        nbytes, share = run["model_bytes"], f", {run['changed_percent']:g}% changed"
        for name, sample in run["methods"].items():
            methods[name + share if name.startswith("kuberefit") else name] = sample
    if methods:
        (folder / "refit.svg").write_text(bars(methods, nbytes))
    if sweep := measured.get("sweep"):
        (folder / "sweep.svg").write_text(curves(sweep["points"], sweep["model_bytes"]))


def bars(methods: Methods, model_bytes: int) -> str:
    """A bar for each method that moves bytes. Its dark end is the engine's pause."""
    left, width, top, row_height = 320, 380, 64, 26
    rows = sorted(
        (sample["seconds"], sample["pause"], name)
        for name, sample in methods.items()
        if sample["wire_bytes"]
    )
    scale, parts = width / rows[-1][0], []
    for row, (seconds, pause, name) in enumerate(rows):
        y, end = top + row_height * row, left + seconds * scale
        light, dark = OURS if name.startswith("kuberefit") else OTHERS
        label = f"{1e3 * seconds:,.0f} ms"
        if pause < 0.95 * seconds:
            label += f", paused for {1e3 * pause:,.0f}"
        parts += [
            _text(left - 8, y + 14, name, "end"),
            _bar(left, end, y, light),
            _bar(end - min(pause, seconds) * scale, end, y, dark),
            _text(end + 6, y + 14, label),
        ]
    note = "The engine is paused for the dark part."
    return _page(left + width + 180, top + row_height * len(rows) + 10, model_bytes, note, parts)


def curves(points: list[dict[str, Any]], model_bytes: int) -> str:
    """A line for each method: its time against the changed share, which has a log axis."""
    left, right, top, bottom = 76, 730, 100, 370
    shares = [point["changed_percent"] for point in points]
    span = math.log(shares[-1] / shares[0])
    xs = [left + (right - left) * math.log(share / shares[0]) / span for share in shares]
    times = {
        name: [1e3 * point["methods"][name]["seconds"] for point in points]
        for name in points[0]["methods"]
    }
    ticks = _ticks(max(map(max, times.values())))
    scale, parts = (bottom - top) / ticks[-1], []
    for tick in ticks:
        y = bottom - tick * scale
        parts += [
            _line([(left, y), (right, y)], "#e5e5e5"),
            _text(left - 10, y + 4, f"{tick:,g} ms", "end"),
        ]
    parts += [_text(x, bottom + 20, f"{s:g}%", "middle") for x, s in zip(xs, shares, strict=True)]
    parts.append(_text((left + right) / 2, bottom + 42, "Elements that a step changes", "middle"))
    for number, ((name, each), style) in enumerate(zip(times.items(), LINES, strict=True)):
        dots = [(x, bottom - ms * scale) for x, ms in zip(xs, each, strict=True)]
        key = left + 220 * number
        parts += [
            _line(dots, *style),
            *(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{style[0]}"/>' for x, y in dots),
            _line([(key, 72), (key + 26, 72)], *style),
            _text(key + 32, 76, name),
        ]
    return _page(right + 30, bottom + 56, model_bytes, "Lower is better.", parts)


def _ticks(highest: float) -> list[float]:
    """Round numbers from zero to `highest` or just past it."""
    unit = 10.0 ** math.floor(math.log10(highest / 6))
    gap = next(unit * times for times in (1, 2, 5, 10) if 6 * unit * times >= highest)
    return [gap * number for number in range(math.ceil(highest / gap) + 1)]


def _page(width: int, height: int, model_bytes: int, note: str, parts: list[str]) -> str:
    title = f"One refit of {model_bytes / 1e6:,.0f} MB"
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        'font-family="sans-serif" font-size="13">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<text x="12" y="24" font-size="15" font-weight="bold">{title}</text>',
        _text(12, 44, f"From new weights on the trainer to new weights in the engine. {note}"),
    ]
    return "\n".join([*head, *parts, "</svg>\n"])


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _bar(start: float, end: float, y: int, colour: str) -> str:
    return f'<rect x="{start:.1f}" y="{y}" width="{end - start:.1f}" height="19" fill="{colour}"/>'


def _line(points: list[tuple[float, float]], colour: str, dashes: str = "none") -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    stroke = f'stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
    return f'<polyline points="{path}" fill="none" {stroke}/>'


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    write(json.loads(arguments.results.read_text())["rows"], arguments.folder)
