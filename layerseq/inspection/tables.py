"""Shows `summary` and `explain` as tables, in a terminal and in a notebook.

Cells hold names that the user chose, so each is escaped and never read as markup.
"""

import html
import io
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_WIDTH = 80
# A rule under the headers, in ASCII so that any console can print it.
_RULE = box.Box("    \n    \n -- \n" + "    \n" * 5, ascii=True)
_NUMERIC = ("parameters", "gradient")


class Tabular:
    """An object that shows itself as a table with a caption."""

    def _contents(self) -> tuple[Sequence[str], Sequence[Sequence[str]], str]:
        """The headers, the rows and the caption."""
        raise NotImplementedError

    def __rich__(self) -> Table:
        headers, rows, caption = self._contents()
        table = Table(box=_RULE, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        table.caption, table.caption_justify = Text(caption), "left"
        table.min_width = min(len(caption), _WIDTH)
        for header in headers:
            numeric = header in _NUMERIC
            table.add_column(header, justify="right" if numeric else "left", overflow="fold", no_wrap=numeric)
        for row in rows:
            table.add_row(*(Text(_printable(cell)) for cell in row))
        return table

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=_WIDTH, color_system=None, force_jupyter=False).print(self.__rich__())
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def _repr_html_(self) -> str:
        headers, rows, caption = self._contents()

        def line(tag: str, cells: Sequence[str]) -> str:
            sides = ("right" if header in _NUMERIC else "left" for header in headers)
            items = (
                f'<{tag} style="text-align:{side}">{html.escape(_printable(cell))}</{tag}>'
                for side, cell in zip(sides, cells, strict=True)
            )
            return f"<tr>{''.join(items)}</tr>"

        # The class keeps MathJax from reading a name with dollar signs as a formula.
        return (
            '<table class="tex2jax_ignore mathjax_ignore">'
            f'<caption style="caption-side:bottom;text-align:left">{html.escape(caption)}</caption>'
            f"<thead>{line('th', headers)}</thead>"
            f"<tbody>{''.join(line('td', row) for row in rows)}</tbody></table>"
        )


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
