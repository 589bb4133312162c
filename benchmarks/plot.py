"""Draws the refit times in a results file as an SVG.

python -m benchmarks.plot build/bench/results.json docs/performance.svg
"""

import argparse
import json
from html import escape
from pathlib import Path

LEFT, WIDTH, TOP, ROW = 230, 430, 64, 26
OURS, OTHERS = ("#9ecae1", "#08519c"), ("#d9d9d9", "#636363")


def draw(methods: dict[str, dict]) -> str:
    """A bar for each method that moves bytes. Its dark end is the engine's pause."""
    bars = sorted(
        (sample["seconds"], sample["pause"], name)
        for name, sample in methods.items()
        if sample["wire_bytes"]
    )
    scale, height = WIDTH / bars[-1][0], TOP + ROW * len(bars) + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {LEFT + WIDTH + 160} {height}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="24" font-size="15" font-weight="bold">One refit of 618 MB</text>',
        '<text x="12" y="44">From new weights on the trainer to new weights in the engine. '
        "The engine is paused for the dark part.</text>",
    ]
    for row, (seconds, pause, name) in enumerate(bars):
        y, end = TOP + ROW * row, LEFT + seconds * scale
        light, dark = OURS if name.startswith("kuberefit") else OTHERS
        label = f"{1e3 * seconds:,.0f} ms"
        if pause < 0.95 * seconds:
            label += f", paused for {1e3 * pause:,.0f}"
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(name)}</text>',
            _bar(LEFT, end, y, light),
            _bar(end - min(pause, seconds) * scale, end, y, dark),
            f'<text x="{end + 6:.1f}" y="{y + 14}">{label}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


def _bar(start: float, end: float, y: int, colour: str) -> str:
    return f'<rect x="{start:.1f}" y="{y}" width="{end - start:.1f}" height="19" fill="{colour}"/>'


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("svg", type=Path)
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    arguments.svg.write_text(draw(results["rows"]["refit"]["measured"]))
