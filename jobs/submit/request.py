"""A command line, parsed here so that its mistakes show at once and its paths can be found."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from weakshot.core.errors import UsageError
from weakshot.data_pipes.sources.spec import Spec, parse_spec
from weakshot.jobs.config.loading import DEFAULTS, load_config, parse_overrides, to_yaml
from weakshot.jobs.config.schema import ROLES
from weakshot.jobs.submit.shipping import SHIPPED

INPUTS = (
    *(*ROLES, "reviewed", "backbone", "space", "val_classes", "val_web", "source", "model", "run"),
    *("metadata", "classes", "lists", "images", "task", "data", "groups", "recipes"),
)
OUTPUTS = ("out", "store", "json")
"""The parameters, of any command, that hold paths."""
_READ_BY_WORKERS = ("source", "metadata", "lists", "data", "task")
_WITHOUT_GPUS = ("pack", "yfcc", "export", "simulate", "settings")


@dataclass(frozen=True)
class Request:
    command: list[str]
    """Such as `run`, or `bench quality`."""
    given: dict[str, Any]
    """By parameter. Paths are absolute."""
    takes_address: bool
    config: str | None = None
    """The YAML of a run's other settings."""

    @property
    def uses_gpus(self) -> bool:
        return self.command[0] not in _WITHOUT_GPUS

    @property
    def runs_alone(self) -> bool:
        """Whether the job's own process does all the work, having no workers or the only copy."""
        shipped = (SHIPPED in str(spec) for _, spec in self.specs(_READ_BY_WORKERS))
        return not self.takes_address or any(shipped)

    def specs(self, names: Sequence[str]) -> Iterator[tuple[str, Spec]]:
        for name in filter(self.given.__contains__, names):
            for value in _listed(self.given[name]):
                if _is_path(name, value):
                    yield name, parse_spec(value)

    def changed(self, names: Sequence[str], change: Callable[[str], str]) -> "Request":
        given = dict(self.given)
        for name in filter(given.__contains__, names):
            values = [change(own) if _is_path(name, own) else own for own in _listed(given[name])]
            given[name] = values if isinstance(given[name], list) else values[0]
        return replace(self, given=given)


def parse(root: Any, words: Sequence[str]) -> Request:
    """`root` is the command group."""
    command, names, words = root, [], list(words[1:] if words[:1] == ["weakshot"] else words)
    while hasattr(command, "commands"):
        known = [name for name in command.commands if not name.startswith("submit")]
        if not words or words[0] not in known:
            raise UsageError(f"Give a command to submit after `--`, one of {', '.join(known)}.")
        names.append(words.pop(0))
        command = command.commands[names[-1]]
    context = command.make_context(f"weakshot {' '.join(names)}", words)
    given = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in context.params.items()
        if name in OUTPUTS or context.get_parameter_source(name).name == "COMMANDLINE"
        if value is not None
    }
    if given.pop("address", None):
        raise UsageError("A submitted command runs on that cluster. Take its own --address out.")
    request = Request(names, given, "address" in context.params)
    if "config" in context.params and "web" in context.params:
        request = _with_config(request)
    return request.changed(INPUTS + OUTPUTS, lambda value: str(parse_spec(value)))


def _with_config(request: Request) -> Request:
    """Paths in --config and --set become flags, like those that were given so."""
    given = dict(request.given)
    flags = {name: given.pop(name) for name in DEFAULTS if name in given}
    overrides = parse_overrides(given.pop("settings", []))
    config = load_config(given.pop("config", None), flags, overrides)
    if not config.web or config.out is None:
        raise UsageError(f"`{request.command[0]}` needs --web and --out.")
    lifted = {k: v for k, v in asdict(config).items() if v and k in (*INPUTS, *OUTPUTS, "workers")}
    rest = replace(config, address=None, **{name: DEFAULTS[name] for name in lifted})
    return replace(request, given=given | lifted | {"web": [*config.web]}, config=to_yaml(rest, {}))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_path(name: str, value: Any) -> bool:
    """A backbone, a space or a recipe may be a name instead."""
    if value == "":
        raise UsageError("A path is empty. Is a shell variable unset?")
    if name == "recipes":
        return value.endswith((".yaml", ".yml"))
    if name not in ("backbone", "space") or value.startswith("/") or "://" in value:
        return True
    return parse_spec(value).location.exists()
