"""A run's settings.

- `schema.py`: `Config`, with every setting and its default.
- `loading.py`: reading it from YAML, flags and overrides, and writing it back.
- `copied.py`: keeping a copied config.yaml from overwriting the run that it came from.
- `identity.py`: how it enters the digests of stored searches and recipes.
"""

from weakshot.jobs.config.loading import (
    DEFAULTS,
    checked,
    command_line,
    load_config,
    origin_of,
    parse_overrides,
    read_yaml,
    to_yaml,
    value_of,
    with_settings,
)
from weakshot.jobs.config.schema import ROLES, Config

__all__ = [
    "DEFAULTS",
    "ROLES",
    "Config",
    "checked",
    "command_line",
    "load_config",
    "origin_of",
    "parse_overrides",
    "read_yaml",
    "to_yaml",
    "value_of",
    "with_settings",
]
