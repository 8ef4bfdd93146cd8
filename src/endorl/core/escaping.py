"""Escaping of user-supplied text for terminals and HTML."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that `text` cannot inject terminal escape sequences."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def format_html_table(
    lines: Sequence[str], headings: Sequence[str], rows: Iterable[Sequence[Any]]
) -> str:
    """Return escaped HTML for a notebook: a paragraph for each of `lines`, then a table."""
    cells = [
        [_format_element("th", heading) for heading in headings],
        *([_format_element("td", value) for value in row] for row in rows),
    ]
    table = "".join(f"<tr>{''.join(row)}</tr>" for row in cells)
    return "".join(_format_element("p", line) for line in lines) + f"<table>{table}</table>"


def _format_element(tag: str, value: Any) -> str:
    text = escape("?" if value is None else escape_control_characters(str(value)))
    # A notebook would render the text between two dollar signs as LaTeX.
    text = text.replace("$", "<span>$</span>")
    return f'<{tag} style="text-align:left">{text}</{tag}>'
