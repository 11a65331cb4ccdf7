"""A run's settings: defaults, then a YAML file, then flags, then dotted overrides."""

import dataclasses
import difflib
import shlex
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from weakshot.core.errors import UsageError
from weakshot.data_pipes.sources.spec import parse_spec
from weakshot.data_pipes.storage.files import check_version
from weakshot.data_pipes.storage.locations import Location, is_url, locate
from weakshot.jobs.config.copied import follow_copy
from weakshot.jobs.config.schema import ROLES, Config
from weakshot.jobs.output.run_files import complete_results

CONFIG_VERSION = 1
_PATHS = (*ROLES, "out", "store", "reviewed", "classes")
_NULLS = ("", "~", "null", "Null", "NULL")


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested settings under their dotted names."""
    for key, value in tree.items():
        name = f"{prefix}{key}".strip().replace("-", "_")
        if isinstance(value, Mapping):
            yield from flatten(value, f"{name}.")
        else:
            yield name, value


DEFAULTS = dict(flatten(dataclasses.asdict(Config())))
"""Every setting's default, by dotted name."""
_SECTIONS = {name.partition(".")[0] for name in DEFAULTS if "." in name}


def load_config(
    file: str | Location | None = None,
    flags: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Config:
    """Merge the settings and validate them. Each argument overrides those before it.

    Args:
        file: A YAML file, whose relative paths count from its folder.
        flags: Top-level settings. A None was not given, and overrides nothing.
        overrides: Settings with dotted or nested names. A None restores the default.
    """
    given = {name: value for name, value in (flags or {}).items() if value is not None}
    values = checked(given, Path.cwd(), "") | checked(overrides or {}, Path.cwd(), "")
    if file is not None:
        values = _read_file(locate(file), uses_its_out="out" not in values) | values
    tree: dict[str, Any] = {}
    for name, value in values.items():
        section, _, key = name.rpartition(".")
        if value is not None:
            (tree.setdefault(section, {}) if section else tree)[key] = value
    try:
        return TypeAdapter(Config).validate_python(tree)
    except ValidationError as error:
        raise UsageError(_explain(error)) from None


def with_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    """Return the config with these settings, by dotted name, changed and validated."""
    return load_config(None, None, dict(flatten(dataclasses.asdict(config))) | dict(settings))


def value_of(config: Config, name: str) -> Any:
    """Return a setting by its dotted name. For `web` it is the first source."""
    value = attrgetter(name)(config)
    return value[0] if isinstance(value, tuple) else value


def parse_overrides(items: Sequence[str], flag: str = "--set") -> dict[str, str | None]:
    """Parse `a.b=VALUE` arguments. Values stay text, but for YAML's spellings of null."""
    overrides = {}
    for item in items:
        name, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise UsageError(f"{flag} {item} has no value. Write {flag} {name}=VALUE.")
        overrides[name] = None if value in _NULLS else value
    return overrides


def to_yaml(config: Config, versions: Mapping[str, str], folder: Location | None = None) -> str:
    """Format the config as a file that `--config` reads, with the libraries' `versions`.

    `folder` is the directory of the run or the search that will hold the file.
    """
    content = {"format_version": CONFIG_VERSION, **dataclasses.asdict(config), "versions": versions}
    if folder is not None:
        content["written_in"] = str(folder)
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


def command_line(config: Config) -> str:
    """Return the `weakshot run` command that gives this config."""
    words = ["weakshot", "run"]
    for name, value in flatten(dataclasses.asdict(config)):
        flag = f"--{name.replace('_', '-')}"
        if value == DEFAULTS[name]:
            continue
        if "." in name:
            words += ["--set", f"{name}={value}"]
        else:
            words += [flag, *(() if value is True else value if name == "web" else [str(value)])]
    return shlex.join(words)


def checked(
    tree: Mapping[str, Any], origin: Path, where: str, *, paths: bool = True
) -> dict[str, Any]:
    """Flatten settings to dotted names, refusing unknown and repeated ones.

    Args:
        tree: Settings with dotted or nested names.
        origin: The folder that relative paths count from.
        where: Follows a setting's name in messages, such as " in run.yaml".
        paths: Whether to make paths absolute.
    """
    values: dict[str, Any] = {}
    for name, value in flatten(tree):
        if name in _SECTIONS and value is None:
            continue
        if name not in DEFAULTS:
            raise UsageError(f"Unknown setting `{name}`{where}. {_suggest(name)}")
        if name in values:
            raise UsageError(f"The setting `{name}` is given twice{where}. Keep one.")
        values[name] = _located(name, value, origin) if paths else value
    return values


def _located(name: str, value: Any, origin: Path) -> Any:
    if name == "web" and isinstance(value, Sequence | Location):
        listed = [value] if isinstance(value, str | Location) else value
        return [_absolute(path, origin) for path in listed]
    if name in _PATHS or (
        name in ("backbone", "text_model") and _is_location(str(value or ""), origin)
    ):
        return _absolute(value, origin)
    return value


def _is_location(backbone: str, origin: Path) -> bool:
    return is_url(backbone) or bool(backbone and (origin / backbone).is_dir())


def _absolute(value: Any, origin: Path) -> Any:
    if value == "":
        raise UsageError("A path is empty. Is a shell variable unset?")
    return str(parse_spec(value, origin)) if isinstance(value, str | Location) else value


def _suggest(name: str) -> str:
    leaf = name.rpartition(".")[2]
    near = [
        known for known in DEFAULTS if known.startswith(f"{name}.") or known.endswith(f".{leaf}")
    ]
    near = near or difflib.get_close_matches(name.lower(), DEFAULTS)
    return f"Did you mean {' or '.join(near)}?" if near else "`weakshot settings` lists them."


def _explain(error: ValidationError) -> str:
    problems = error.errors()
    location = [str(part) for part in problems[0]["loc"]]
    if cause := problems[0].get("ctx", {}).get("error"):
        return f"The setting {'.'.join([*location, str(cause)])}."
    name = ".".join(location[: 2 if location[0] in _SECTIONS else 1])
    wanted = [
        p["msg"].removeprefix("Input ") for p in problems if p["loc"][:2] == problems[0]["loc"][:2]
    ]
    return f"The setting {name} is {problems[0]['input']!r}, but {', or '.join(wanted)}."


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text for pydantic, so `1e-3` is a number and a folder `007` is not."""

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in _NULLS else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"`{key.value}` is given twice", key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_yaml(path: Location, flag: str) -> dict[str, Any]:
    """Read a YAML mapping, leaving its scalars as text. `flag` names the file in errors."""
    try:
        tree = yaml.load(path.read_bytes(), _TextLoader) or {}
    except OSError as error:
        raise UsageError(f"{flag} {path} cannot be read: {error.strerror}.") from error
    except yaml.reader.ReaderError as error:
        raise UsageError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(tree, dict):
        raise UsageError(f"{path} must hold `name: value` lines, with a space after each colon.")
    return tree


def origin_of(file: Location) -> Path:
    """Return the folder that a file's relative paths count from."""
    return file.parent if isinstance(file, Path) else Path.cwd()


def _read_file(path: Location, *, uses_its_out: bool) -> dict[str, Any]:
    complete_results(path.parent)
    tree = read_yaml(path, "--config")
    is_ours, written_in = bool(tree.pop("versions", None)), tree.pop("written_in", None)
    version = str(tree.pop("format_version", CONFIG_VERSION))
    if not version.isdecimal():
        raise UsageError(f"format_version in {path} must be a whole number, not {version!r}.")
    check_version(path, int(version), CONFIG_VERSION)
    values = checked(tree, origin_of(path), f" in {path}")
    if not is_ours:
        return values
    old = locate(str(written_in)) if written_in else None
    paths = {name: values[name] for name in _PATHS if values.get(name)}
    return values | follow_copy(path, old, paths, uses_its_out=uses_its_out)
