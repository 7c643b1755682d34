"""An account of a fit as plain text, HTML or Markdown. Users' text is escaped here alone."""

import re
import textwrap
from dataclasses import dataclass, field
from html import escape
from typing import Any

import numpy as np
import pandas as pd

WIDTH = 92


@dataclass
class Account:
    """What there is to say of a fit, in plain text.

    Attributes:
        alerts: what could make the results wrong. They come first.
        lead: topics that come before the tables.
        details: topics that come after them.
        checklist: further topics, for the report alone.
    """

    title: str
    alerts: list[str] = field(default_factory=list)
    lead: dict[str, str] = field(default_factory=dict)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    details: dict[str, str] = field(default_factory=dict)
    checklist: dict[str, str] = field(default_factory=dict)


class Markdown(str):
    """Markdown text, which a notebook shows formatted."""

    def _repr_markdown_(self) -> str:
        return str(self)


def number(value: float) -> str:
    """About four significant digits, without an exponent at everyday sizes."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:#.4g}" if value else "0"


def _cell(column: str, value: Any) -> str:
    if not isinstance(value, float | np.floating) or column in (
        "term",
        "group",
        "arm",
        "clip",
        "trim",
    ):
        return str(value)
    if np.isnan(value):
        return "-"
    if column == "p_value":
        return "<0.001" if value < 0.001 else f"{value:.3f}"
    return f"{value:.3f}" if column in ("weight", "before", "after") else number(float(value))


def _cells(table: pd.DataFrame) -> list[list[str]]:
    """The header and the rows, as text."""
    columns = [[str(name), *(_cell(name, value) for value in table[name])] for name in table]
    return [list(row) for row in zip(*columns, strict=True)]


def text(account: Account) -> str:
    """For a terminal."""

    def paragraphs(topics: Any) -> str:
        lines = (f"{topic}: {words}" for topic, words in topics)
        return "\n".join(
            textwrap.fill(line, WIDTH, subsequent_indent="  ", break_on_hyphens=False)
            for line in lines
        )

    def grid(title: str, table: pd.DataFrame) -> str:
        rows = _cells(table)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        pads = [str.rjust if kind.kind in "fiu" else str.ljust for kind in table.dtypes]
        lines = (
            "  ".join(pad(c, w) for pad, c, w in zip(pads, row, widths, strict=True))
            for row in rows
        )
        return "\n".join([f"{title}:", *(f"  {line}".rstrip() for line in lines)])

    parts = [
        paragraphs(("WARNING", alert) for alert in account.alerts),
        account.title,
        paragraphs(account.lead.items()),
        *(grid(*item) for item in account.tables.items()),
        paragraphs(account.details.items()),
    ]
    return "\n\n".join(filter(None, parts))


def html(account: Account) -> str:
    """For a notebook, where these classes keep MathJax from reading `$` as mathematics."""

    def paragraphs(topics: Any) -> str:
        return "".join(
            f"<p><strong>{escape(topic)}:</strong> {escape(words)}</p>" for topic, words in topics
        )

    def grid(title: str, table: pd.DataFrame) -> str:
        header, *rows = _cells(table)
        lines = [("th", header), *(("td", row) for row in rows)]
        body = "".join(
            "<tr>" + "".join(f"<{tag}>{escape(c)}</{tag}>" for c in row) + "</tr>"
            for tag, row in lines
        )
        return f"<h4>{escape(title)}</h4><table>{body}</table>"

    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        + paragraphs(("Warning", alert) for alert in account.alerts)
        + f"<h3>{escape(account.title)}</h3>"
        + paragraphs(account.lead.items())
        + "".join(grid(*item) for item in account.tables.items())
        + paragraphs(account.details.items())
        + "</div>"
    )


def _literal(words: str) -> str:
    """Text that Markdown shows as typed. An underscore inside a word is already safe."""
    marked = re.sub(r"[\\`*\[\]|$~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(words.split()))
    return escape(marked, quote=False)


def markdown(account: Account) -> Markdown:
    """For a paper: the checklist, then every table."""

    def grid(title: str, rows: list[list[str]]) -> str:
        lines = [[_literal(cell) for cell in row] for row in rows]
        lines.insert(1, ["---"] * len(rows[0]))
        return f"## {_literal(title)}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)

    topics = {**account.checklist, **account.lead, **account.details}
    parts = [
        f"# {_literal(account.title)}",
        *(f"> **Warning:** {_literal(alert)}" for alert in account.alerts),
        grid("Checklist", [["Item", "This analysis"], *map(list, topics.items())]),
        *(grid(title, _cells(table)) for title, table in account.tables.items()),
    ]
    return Markdown("\n\n".join(parts) + "\n")
