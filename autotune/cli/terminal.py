"""Output. Users' text is never read as markup, and piped text is never wrapped or cut."""

import json
import sys
from collections.abc import Sequence

from rich.console import Console
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from autotune.report.summary import printable

_UNWRAPPED_WIDTH = 400
_MOST_LISTED = 5


def console(*, stderr: bool = False) -> Console:
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _UNWRAPPED_WIDTH
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def say(text: str = "", style: str | None = None, *, stderr: bool = False) -> None:
    console(stderr=stderr).print(text, style=style, soft_wrap=True)


def note(text: str) -> None:
    say(f"note: {printable(text)}", stderr=True)


def abridged(items: Sequence[str]) -> str:
    return ", ".join([*items[:_MOST_LISTED], *["..."] * (len(items) > _MOST_LISTED)])


def operators(labels: Sequence[str]) -> str:
    """A kernel may have dozens. This names each kind once, and where the last one comes from."""
    kinds = dict.fromkeys(label.partition(" (")[0] for label in labels)
    return abridged(list(kinds)) + "".join(labels[-1].partition(" (")[1:])


def print_json(value: object) -> None:
    print(json.dumps(value, allow_nan=False))


def print_code(text: str, language: str) -> None:
    if sys.stdout.isatty():
        coloured = Syntax("", language, theme="ansi_dark").highlight(text.rstrip("\n"))
        coloured.rstrip()
        console().print(coloured, soft_wrap=True)
    else:
        print(text.rstrip("\n"))


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str | Text]]) -> None:
    """A heading that starts with > stands over figures: they keep to the right and to one line."""
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in headings:
        if heading.startswith(">"):
            table.add_column(heading[1:], justify="right", no_wrap=True)
        else:
            table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*row)
    console().print(table)
