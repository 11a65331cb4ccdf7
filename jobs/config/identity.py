"""The settings as they enter the digests under which searches and recipes store their results.

Those digests are a format, so they take the settings as version 1 spelt them. A new setting, or a
changed default, needs an entry here.
"""

from dataclasses import asdict
from typing import Any

from weakshot.jobs.config.schema import Config

_ADDED = ("text_model", "classes", "names", "auto")
"""The settings that version 1 lacked. They count only where they differ from their defaults."""
_IGNORED = (("engine", "int8"), ("engine", "micro_batch"), ("relevance", "exact"))
"""Later settings that only trade speed against rounding, or against a few far neighbours."""
_UNSET = {
    ("train", "backbone_lr"): 3e-4,
    ("simnet", "backbone_lr"): 3e-5,
    ("simnet", "warmup_lr"): 3e-4,
    ("augment", "flip"): True,
    ("engine", "compile"): False,
    ("engine", "zero"): 1,
}
"""How version 1 spelt the settings that are now left unset."""


def identifying(config: Config) -> dict[str, Any]:
    """Return the settings that identify a stored result, as JSON values."""
    settings, defaults = asdict(config), asdict(Config())
    for name in _ADDED:
        if settings[name] == defaults[name]:
            del settings[name]
    for section, name in _IGNORED:
        del settings[section][name]
    for (section, name), value in _UNSET.items():
        if settings[section][name] is None:
            settings[section][name] = value
    return settings
