"""Self-contained HTML pages. Their content security policy blocks scripts and requests."""

from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pandas import DataFrame

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2330; background: white }
body { max-width: 66rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.35rem }
table { border-collapse: collapse; width: 100% }
td, th { padding: .3rem .6rem; border-top: 1px solid #dde2ea; text-align: left }
.wide { overflow-x: auto }
"""


def render_page(title: str, body: str, style: str) -> str:
    """Return a complete HTML document.

    Args:
        title: Plain text; it is escaped.
        body: HTML, in which the caller has escaped all user text.
        style: CSS rules, added to the shared ones.
    """
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'<meta name="viewport" content="width=device-width"><title>{escape(title)}</title>'
        f"<style>{_STYLE}{style}</style><h1>{escape(title)}</h1>{body}</html>\n"
    )


def render_table(table: "DataFrame", escape_cells: bool = True) -> str:
    """Return `table` as HTML that scrolls horizontally on a narrow screen.

    Args:
        table: The cells, as text. The index is omitted.
        escape_cells: False if the cells and column names are HTML already.
    """
    html = table.to_html(index=False, border=0, justify="unset", escape=escape_cells)
    return f'<div class="wide">{html}</div>'
