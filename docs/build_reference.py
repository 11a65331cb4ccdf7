"""Write the reference pages that are made from the code: `make reference`."""

import ast
import dataclasses
import inspect
import json
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import typer

from weakshot.__main__ import app
from weakshot.jobs.config import Config

FOLDER = Path(__file__).parent / "reference"
_GENERATED = re.compile(r"(?s)(?<=<!-- generated -->\n).*(?=<!-- end -->)")


def pages() -> dict[Path, str]:
    """What each page should hold. Only the part between its two marks is made here."""
    parts = {"commands.md": _commands(), "settings.md": _settings(Config(), "")}
    return {
        FOLDER / name: _GENERATED.sub(
            "\n".join(lines).replace("\\", "\\\\") + "\n", (FOLDER / name).read_text("utf-8")
        )
        for name, lines in parts.items()
    }


def _commands() -> Iterator[str]:
    root: Any = typer.main.get_command(app)
    for name, command in root.commands.items():
        if not command.hidden:
            context = command.make_context(
                f"weakshot {name}", [], resilient_parsing=True, terminal_width=100
            )
            with context:
                yield from (f"## {name}", "", "```text", context.get_help(), "```", "")


def _settings(section: Any, name: str) -> Iterator[str]:
    meanings, prefix = _field_docstrings(type(section)), f"{name}." if name else ""
    values = {field.name: getattr(section, field.name) for field in dataclasses.fields(section)}
    yield from (f"## {name or 'Top level'}", "", " ".join(section.__doc__.split()), "")
    yield from ("| Setting | Default | Meaning |", "|---|---|---|")
    for key, value in values.items():
        if not dataclasses.is_dataclass(value):
            default = "" if value in (None, ()) else f"`{json.dumps(value).strip(chr(34))}`"
            yield f"| `{prefix}{key}` | {default} | {meanings[key]} |"
    yield ""
    for key, value in values.items():
        if dataclasses.is_dataclass(value):
            yield from _settings(value, key)


def _field_docstrings(kind: type) -> dict[str, str]:
    """Python keeps none of them, so they are read from the source."""
    meanings = {}
    for ancestor in reversed(kind.__mro__[:-1]):
        definition: Any = ast.parse(inspect.getsource(ancestor)).body[0]
        for field, following in pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr):
                text = ast.literal_eval(following.value)
                meanings[ast.unparse(field.target)] = " ".join(text.split())
    return meanings


if __name__ == "__main__":
    for page, content in pages().items():
        page.write_text(content, "utf-8")
