"""A search space: for each setting, a list of values or a range."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from weakshot.core.errors import UsageError
from weakshot.core.rng import generator
from weakshot.data_pipes.storage.locations import locate
from weakshot.jobs.config import (
    Config,
    checked,
    origin_of,
    parse_overrides,
    read_yaml,
    value_of,
    with_settings,
)

MAX_TRIALS = 10_000
_FIXED = re.compile(r"val|test|out|store|workers|address|report\..*")
_RANGE = re.compile(r"([-+.\de]+?)\s*\.\.\s*([-+.\de]+)\s*(log)?", re.IGNORECASE)

Point = dict[str, Any]
"""One value for each varied setting, by dotted name."""


class Range(NamedTuple):
    """An interval to draw from, evenly or on a `log` scale. `whole` limits it to integers."""

    low: float
    high: float
    log: bool
    whole: bool = False

    def at(self, share: float) -> float:
        """Return the value a `share` of the way along. Each integer gets a whole stretch."""
        low, high = self.low, self.high + self.whole
        value = low * (high / low) ** share if self.log else low + (high - low) * share
        return self.tidy(math.floor(value) if self.whole else value)

    def tidy(self, value: float) -> float:
        """Round a value to three digits or to an integer, and keep it within the range."""
        value = min(self.high, max(self.low, value if self.whole else float(f"{value:.3g}")))
        return int(value) if self.whole else value


@dataclass(frozen=True)
class Space:
    """The values that each setting may take, by dotted name."""

    domains: dict[str, Range | list[Any]]

    def fitted(self, config: Config) -> tuple[Config, "Space"]:
        """Validate every value, and return the config and the space with their proper types.

        A setting that has only one value moves from the space to the config.
        """
        single = {k: v[0] for k, v in self.domains.items() if isinstance(v, list) and len(v) == 1}
        config, domains = with_settings(config, single), dict[str, Range | list[Any]]()
        for name, domain in self.domains.items():
            if isinstance(domain, Range):
                ends = [value_of(with_settings(config, {name: end}), name) for end in domain[:2]]
                domains[name] = domain._replace(whole=isinstance(ends[0], int))
            elif name not in single:
                values = (
                    value_of(with_settings(config, {name: choice}), name) for choice in domain
                )
                domains[name] = list(dict.fromkeys(values))
        if not domains:
            raise UsageError("The space has nothing to vary. Give a setting two or more values.")
        return config, Space(domains)

    def grid(self) -> list[Point]:
        """Return every combination of the values."""
        for name, domain in self.domains.items():
            if isinstance(domain, Range):
                raise UsageError(f"A grid needs a list of values for {name}, not a range.")
        if (count := math.prod(map(len, self.domains.values()))) > MAX_TRIALS:
            raise UsageError(f"The grid has {count:,} points, and {MAX_TRIALS:,} is the most.")
        return [*map(self._point, itertools.product(*self.domains.values()))]

    def random(self, count: int, seed: int) -> list[Point]:
        """Draw up to `count` distinct points. A longer draw starts with a shorter one."""
        rng, points = generator(seed, "search"), dict[tuple[Any, ...], None]()
        for _ in range(50 * count):
            points[tuple(_random(domain, rng) for domain in self.domains.values())] = None
            if len(points) == count:
                break
        return [*map(self._point, points)]

    def suggested(self, trial: Any) -> Point:
        """Return the point that an Optuna trial suggests."""
        point = {}
        for name, domain in self.domains.items():
            if isinstance(domain, Range):
                suggest = trial.suggest_int if domain.whole else trial.suggest_float
                low, high = map(domain.tidy, domain[:2]) if domain.whole else domain[:2]
                point[name] = domain.tidy(suggest(name, low, high, log=domain.log))
            else:
                point[name] = trial.suggest_categorical(name, domain)
        return point

    def _point(self, values: Sequence[Any]) -> Point:
        return dict(zip(self.domains, values, strict=True))


def read_space(name: str | None, varied: Sequence[str]) -> Space:
    """Read the built-in space or the file `name`, and add the `--vary` arguments over it."""
    domains = {}
    if name is not None:
        built_in = Path(__file__).with_name(f"{Path(name).name}.yaml")
        file = built_in if name == built_in.stem and built_in.is_file() else locate(name)
        tree = read_yaml(file, "--space")
        domains = _domains(tree, origin_of(file), f" in {file}")
    domains |= _domains(parse_overrides(varied, "--vary"), Path.cwd(), "")
    if not domains:
        raise UsageError("Say what to search: --space simtrans, simnoipro or FILE, or --vary.")
    return Space(domains)


def _domains(tree: dict[str, Any], origin: Path, where: str) -> dict[str, Range | list[Any]]:
    domains: dict[str, Range | list[Any]] = {}
    for name, given in checked(tree, origin, where, paths=False).items():
        if _FIXED.fullmatch(name):
            raise UsageError(f"`{name}`{where} cannot be searched. Give it as an option.")
        if isinstance(given, str) and (match := _RANGE.fullmatch(given)):
            domains[name] = _range(name, match)
            continue
        listed = given if isinstance(given, list) else (given or "").strip("[]").split(",")
        texts = [item.strip() if isinstance(item, str) else item for item in listed]
        if not texts or "" in texts or not all(isinstance(text, str | None) for text in texts):
            raise UsageError(f"`{name}`{where} needs values, such as 1,2,5 or a range 0.1..1.")
        domains[name] = [checked({name: text}, origin, where)[name] for text in texts]
    return domains


def _range(name: str, match: re.Match[str]) -> Range:
    try:
        low, high, log = float(match[1]), float(match[2]), bool(match[3])
    except ValueError:
        raise UsageError(f"The range of {name}, {match[0]}, must be two numbers.") from None
    if not low < high or (log and low <= 0):
        raise UsageError(f"The range of {name} must rise" + ", from above 0" * log + ".")
    return Range(low, high, log)


def _random(domain: Range | list[Any], rng: np.random.Generator) -> Any:
    share = rng.random()
    return domain.at(share) if isinstance(domain, Range) else domain[int(share * len(domain))]
