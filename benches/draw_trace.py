"""Draws a trace's last spans for the guide: `draw_trace.py TRACE COUNT > FILE.svg`."""

import json
import sys
from html import escape
from pathlib import Path

LEFT, WIDTH, ROW = 80, 800, 34
COLOURS = {"copy": "#4e79a7", "kernel": "#59a14f", "wait": "#d0d0d0"}


def main() -> None:
    events = json.loads(Path(sys.argv[1]).read_text())
    tracks = {
        event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"
    }
    spans = sorted((event for event in events if event["ph"] == "X"), key=lambda span: span["ts"])
    spans = spans[-int(sys.argv[2]) :]
    rows = sorted({span["tid"] for span in spans})
    start = spans[0]["ts"]
    length = max(span["ts"] + span["dur"] for span in spans) - start
    bottom = ROW * len(rows) + 20
    size = f'width="{LEFT + WIDTH + 10}" height="{bottom + 10}"'
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    print('<rect width="100%" height="100%" fill="white"/>')
    for row, track in enumerate(rows):
        print(f'<text x="4" y="{row * ROW + 22}">{escape(tracks[track])}</text>')
    for span in spans:
        x, width = LEFT + WIDTH * (span["ts"] - start) / length, WIDTH * span["dur"] / length
        place = (
            f'x="{x:.1f}" y="{rows.index(span["tid"]) * ROW + 6}" width="{max(width - 1, 1):.1f}"'
        )
        title = f"<title>{escape(span['name'])}</title>"
        print(f'<rect {place} height="{ROW - 8}" fill="{COLOURS[span["cat"]]}">{title}</rect>')
    for index, (category, colour) in enumerate(COLOURS.items()):
        x = LEFT + 90 * index
        print(f'<rect x="{x}" y="{bottom - 10}" width="12" height="12" fill="{colour}"/>')
        print(f'<text x="{x + 16}" y="{bottom}">{category}</text>')
    total = f"{length / 1e3:.1f} ms in all"
    print(f'<text x="{LEFT + WIDTH}" y="{bottom}" text-anchor="end">{total}</text>')
    print("</svg>")


if __name__ == "__main__":
    main()
