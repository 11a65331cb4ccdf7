"""A run's settings, and reading them from YAML, flags and overrides."""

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
