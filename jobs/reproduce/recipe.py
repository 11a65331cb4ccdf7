"""Recipes: a table's rows, columns, published figures and claims, and each paper's settings."""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from weakshot.core.errors import UsageError, some
from weakshot.data_pipes.storage.locations import Location, locate
from weakshot.jobs.config import read_yaml

FOLDER = Path(__file__).with_name("recipes")
PAPERS = ("simtrans", "simnoipro")
Cell = dict[str, str | None]
"""Dotted settings, and `dataset`, `method`, `metric`, `ours` and `data.*`."""


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


Read = TypeVar("Read", bound=_Strict)


class Rule(_Strict):
    """Settings of a paper that apply only to the cells that match `when`."""

    when: dict[str, str]
    """Patterns for a cell's values, and for `given`, which is `images` or `features`."""
    set: Cell


class Paper(_Strict):
    """What all of a paper's recipes share, from recipes/PAPER.yaml."""

    metric: str
    trials: int
    roles: list[str]
    problem: Cell
    """What rows of our defaults keep too."""
    settings: Cell
    rules: list[Rule]
    quick: Cell
    search: dict[str, dict[str, list[float]]] = {}
    """By method, the values to try of the settings that the paper does not publish."""


class Claim(_Strict):
    """An ordering that the paper asserts, which is checked against the measured figures."""

    says: str
    order: list[list[str]] = Field(min_length=2)
    """Tiers of rows, or of columns, from the lowest."""
    within: list[str] = []
    """The columns, or rows, where it is said to hold. By default, all."""


class Recipe(_Strict):
    """One table. A cell's settings are those of `set`, then its column's, then its row's."""

    title: str
    paper: Literal["simtrans", "simnoipro"]
    dataset: str
    rows: dict[str, Cell] = Field(min_length=1)
    columns: dict[str, Cell] = Field({"Accuracy": {}}, min_length=1)
    set: Cell = {}
    ours: list[str] | None = None
    """The methods that get a row with our defaults. By default, the paper's and `auto`."""
    trials: int | None = None
    published: dict[str, list[float | None]] = {}
    claims: list[Claim] = []
    plot: Literal["dots", "lines"] = "dots"
    figure: Literal["weights", "histograms", "groups"] | None = None
    show: list[str] = []
    """Parts of the names of the classes that the figure prefers."""
    note: str = ""


def find_recipes(words: Sequence[str]) -> dict[str, Recipe]:
    """Read the recipes, papers or YAML files that `words` name, by output folder's name."""
    known, files = _built_in(), dict[str, Location]()
    for word in words:
        name = word.strip().lower().replace("_", "-").rstrip("/")
        if word.endswith((".yaml", ".yml")):
            file = locate(word)
            if files.setdefault(file.name.removesuffix(file.suffix), file) != file:
                raise UsageError(f"Two recipes are called {file.name}. Rename one.")
        elif found := {k: v for k, v in known.items() if name in (k, k.partition("/")[0])}:
            files |= found
        else:
            near = [candidate for candidate in known if candidate.endswith(f"/{name}")]
            near = near or difflib.get_close_matches(name, known, 2)
            hint = (
                f"Did you mean {' or '.join(near)}?" if near else "`weakshot reproduce` lists them."
            )
            raise UsageError(f"Unknown recipe {word!r}. {hint}")
    return {name: _checked(_read(Recipe, file), file) for name, file in files.items()}


def paper_of(recipe: Recipe) -> Paper:
    """Read the settings of the recipe's paper."""
    return _read(Paper, FOLDER / f"{recipe.paper}.yaml")


def catalogue() -> str:
    """Return a line for each built-in recipe, with its name and title."""
    return "\n".join(f"{name:30}{recipe.title}" for name, recipe in find_recipes(PAPERS).items())


def _built_in() -> dict[str, Path]:
    return {f"{p}/{file.stem}": file for p in PAPERS for file in sorted(FOLDER.glob(f"{p}/*.yaml"))}


def _read(kind: type[Read], file: Location) -> Read:
    try:
        return kind.model_validate(read_yaml(file, "The recipe"))
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{file}, {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None


def _checked(recipe: Recipe, file: Location) -> Recipe:
    for row, figures in recipe.published.items():
        if row not in recipe.rows or len(figures) != len(recipe.columns):
            raise UsageError(f"{file}: `published` needs a row's name, and a figure or ~ a column.")
    for claim in recipe.claims:
        named = {name for tier in claim.order for name in tier}
        axes = ((recipe.rows, recipe.columns), (recipe.columns, recipe.rows))
        if not any(named <= a.keys() and {*claim.within} <= b.keys() for a, b in axes):
            raise UsageError(f"{file}: a claim must order rows or columns, not {some(named)}.")
    return recipe
