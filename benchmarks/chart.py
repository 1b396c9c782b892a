"""Redraws the charts of docs/performance.md from its tables.

A chart is an image that directly follows a table. Its alternative text is its title, and it has a bar for
each cell that holds a ratio, such as `2.5x`, grouped by row.
"""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
WIDTH, MARGIN, MAX_BAR_WIDTH, LINE_HEIGHT, BAR_HEIGHT = 710, 240, 410, 20, 12
COLORS = ["#1f5f8b", "#e08a1e", "#3a9d5d", "#9b59b6", "#7f8c8d"]


def parse_ratios(table):
    """Return {row name: {column name: ratio}}."""
    (_, *columns), _, *rows = (
        [cell.strip().replace("`", "") for cell in line.split("|")[1:-1]] for line in table
    )
    return {
        name: {
            column: float(match[1])
            for column, cell in zip(columns, cells, strict=True)
            if (match := re.fullmatch(r"([\d.]+)x", cell))
        }
        for name, *cells in rows
    }


def draw_text(x, y, text, attributes=""):
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'


def draw_bar(x, y, width, color):
    return f'<rect x="{x}" y="{y}" width="{width}" height="{BAR_HEIGHT - 1}" fill="{color}"/>'


def draw_chart(title, ratios):
    colors = dict(
        zip(dict.fromkeys(column for row in ratios.values() for column in row), COLORS, strict=False)
    )
    scale = MAX_BAR_WIDTH / max(1, *(ratio for row in ratios.values() for ratio in row.values()))
    parts, y = [draw_text(MARGIN, LINE_HEIGHT, title, 'font-weight="bold" font-size="13"')], LINE_HEIGHT + 10
    for column, color in colors.items() if len(colors) > 1 else ():
        parts += [draw_bar(MARGIN, y, BAR_HEIGHT, color), draw_text(MARGIN + 18, y + 10, column)]
        y += BAR_HEIGHT + 2
    top = y = y + 6
    for name, row in ratios.items():
        parts.append(draw_text(MARGIN - 8, y + len(row) * BAR_HEIGHT // 2 + 4, name, 'text-anchor="end"'))
        for column, ratio in row.items():
            width = round(scale * ratio)
            parts += [
                draw_bar(MARGIN, y, width, colors[column]),
                draw_text(MARGIN + width + 4, y + 10, f"{ratio:g}x"),
            ]
            y += BAR_HEIGHT
        y += BAR_HEIGHT // 2
    parity = MARGIN + round(scale)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + LINE_HEIGHT}"',
        '  font-family="sans-serif" font-size="11">',
        '<rect width="100%" height="100%" fill="white"/>',
        *parts,
        f'<path d="M{parity} {top} V{y}" stroke="black" stroke-dasharray="3"/>',
        draw_text(parity, y + 12, "1x", 'text-anchor="middle"'),
        "</svg>\n",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    page = (DOCS / "performance.md").read_text()
    for table, title, path in re.findall(r"((?:^\|.*\n)+)\n!\[(.+)\]\((.+\.svg)\)", page, re.M):
        (DOCS / path).write_text(draw_chart(title, parse_ratios(table.splitlines())))
