"""A SRC as typed: a path or URL, then any options, as in `list.csv#path=file#label=species`."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from weakshot.core.errors import UsageError
from weakshot.data_pipes.sources.text import read_text
from weakshot.data_pipes.storage.locations import Location, locate

OPTIONS = ("label", "path", "root", "split", "classes")
_LOCATIONS = ("root", "classes")
_OPTION = re.compile(rf"#({'|'.join(OPTIONS)})=")
_NUMBER = re.compile(r"-?[0-9]{1,18}(\.0*)?")


@dataclass(frozen=True)
class Spec:
    """A parsed source: its absolute location, and its `#name=value` options."""

    location: Location
    options: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return str(self.location) + "".join(f"#{k}={v}" for k, v in self.options.items())

    def with_option(self, name: str, value: str) -> "Spec":
        return replace(self, options=self.options | {name: value})

    def allow(self, names: Collection[str], kind: str) -> None:
        """Raise `UsageError` for any option outside `names`.

        The message calls the source `kind`.
        """
        for name in self.options.keys() - set(names):
            raise UsageError(f"#{name}= does not apply to {self.location}, which is {kind}.")

    def class_names(self) -> dict[str, str]:
        """Map class numbers, as text from "0", to the lines of the `#classes=` file, if any."""
        if "classes" not in self.options:
            return {}
        lines = read_text(locate(self.options["classes"])).rstrip().splitlines()
        return {str(number): line.strip() for number, line in enumerate(lines)}


class WrongLevel(UsageError):
    """A mistake that another SRC would mend. Callers turn `better` into the corrected command."""

    def __init__(self, problem: str, better: dict[str, Spec]) -> None:
        super().__init__(problem)
        self.better = better
        """The sources to give instead, by the name of each part, such as `train`."""


def named(label: str, names: dict[str, str]) -> str:
    """Replace a numeric label by its name from `Spec.class_names`.

    Other labels pass through. A number that has no name raises `UsageError`, since it suggests that
    all the names are shifted.
    """
    if not names or not _NUMBER.fullmatch(label):
        return label
    if (number := str(int(label.partition(".")[0]))) not in names:
        raise UsageError(
            f"#classes= names the labels 0 to {len(names) - 1}, but there is a label {label}. If "
            "they count from 1, start that file with a spare line."
        )
    return names[number]


def parse_spec(value: object, origin: Path | None = None) -> Spec:
    """Parse a source as typed. Relative paths count from `origin`, or the working folder."""
    where, *words = _OPTION.split(str(value))
    options = {name: text.strip() for name, text in zip(words[::2], words[1::2], strict=True)}
    for name in options.keys() & _LOCATIONS:
        options[name] = str(locate(options[name], origin))
    return Spec(locate(where, origin), options)
