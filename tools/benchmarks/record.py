"""Save a suite's results in benchmarks.md, and generate the chart from them."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs" / "reference"
BENCHMARKS_PAGE, CHART_FILE = DOCS / "benchmarks.md", DOCS / "speed.svg"

# The values are row labels in the tables of docs/reference/benchmarks.md.
CASE_BY_BAR_LABEL = {
    "GET, 64 asyncio tasks": "GET, asyncio, 64 tasks",
    "GET, one blocking caller": "GET, one blocking caller",
    "GET, batches of 500": "GET, batches of 500",
    "GET, 8 threads": "GET, 8 threads",
    "GET, 64 tasks, 1 ms away": "GET 1 ms away, 64 tasks",
    "Django get": "Django get",
    "Django get, 8 threads": "Django get, 8 threads",
    "Cache hit, 64 asyncio tasks": "hit, asyncio, 64 tasks",
    "Cache hit, one blocking caller": "hit, one blocking caller",
    "Cache hit, local tier": "hit, local tier",
    "GET on memory://": "memory:// GET",
}
CHART_WIDTH, LABEL_WIDTH, ROW_HEIGHT, TOP_MARGIN = 830, 220, 30, 36


def save_results(suite: str, output: str) -> None:
    section = re.compile(rf"(?<=<!-- {suite} -->\n).*?(?=<!-- /{suite} -->)", re.DOTALL)
    page, match_count = section.subn(
        lambda _: f"\n{output.strip()}\n\n", BENCHMARKS_PAGE.read_text("utf-8")
    )
    if not match_count:
        raise SystemExit(f"{BENCHMARKS_PAGE.name} has no <!-- {suite} --> section")
    BENCHMARKS_PAGE.write_text(page, "utf-8")
    CHART_FILE.write_text(render_chart(page), "utf-8")


def render_chart(page: str) -> str:
    """Return an SVG bar chart of the cases in `page`, as multiples of the best peer's rate."""
    rows = {
        cells[0]: cells for line in page.splitlines() if (cells := line.strip("| ").split(" | "))
    }
    bars = [(label, *rows[case][1:4]) for label, case in CASE_BY_BAR_LABEL.items() if case in rows]
    scale = 330 / max((float(ratio[:-1]) for *_, ratio in bars), default=1)
    bottom_y = TOP_MARGIN + ROW_HEIGHT * len(bars)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{CHART_WIDTH}" height="{bottom_y + 26}" '
        'font-family="sans-serif" font-size="13" fill="#24292f">',
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        '<text x="12" y="22" font-weight="bold">Calls per second, against the fastest peer</text>',
    ]
    for index, (label, rate, peer, ratio) in enumerate(bars):
        y, bar_width = TOP_MARGIN + ROW_HEIGHT * index, float(ratio[:-1]) * scale
        note = f"{rate}/s, {ratio} {peer.rpartition(' ')[0]}"
        note_x = LABEL_WIDTH + max(bar_width, scale) + 6
        parts += [
            f'<text x="{LABEL_WIDTH - 8}" y="{y + 16}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LABEL_WIDTH}" y="{y}" width="{bar_width:.0f}" height="22" fill="#2f6fb5"/>',
            f'<text x="{note_x:.0f}" y="{y + 16}">{escape(note)}</text>',
        ]
    x = f"{LABEL_WIDTH + scale:.0f}"
    parts += [
        f'<path d="M{x} {TOP_MARGIN - 4}V{bottom_y}" stroke="#d1741f" stroke-width="2"/>',
        f'<text x="{x}" y="{bottom_y + 16}" text-anchor="middle">the peer</text>',
    ]
    return "\n".join([*parts, "</svg>\n"])
