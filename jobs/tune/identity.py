"""What identifies a search, so that only the same one adds to its stored trials.

The identity is stored with the trials, so it is a format: a hash of the settings as version 1 spelt
them. A new setting, or a changed default, needs an entry here.
"""

from dataclasses import asdict, replace

from weakshot.data_pipes.storage.files import fingerprint
from weakshot.jobs.config import Config
from weakshot.jobs.stages.words.text_model import NO_MODEL
from weakshot.jobs.tune.space import Space

_ADDED = ("text_model", "classes", "names", "auto")
"""The settings that version 1 lacked. They count only where they differ from their defaults."""
_UNSET = {
    ("train", "backbone_lr"): 3e-4,
    ("simnet", "backbone_lr"): 3e-5,
    ("simnet", "warmup_lr"): 3e-4,
    ("augment", "flip"): True,
}
"""How version 1 spelt the settings that are now left unset."""


def identify(space: Space, config: Config, *validation: object) -> str:
    """Return the identity of a search over `space` from `config`, validated in that way."""
    text_model = None if config.text_model == NO_MODEL else config.text_model
    settings = asdict(replace(config, workers=None, address=None, text_model=text_model))
    defaults = asdict(Config())
    for name in _ADDED:
        if settings[name] == defaults[name]:
            del settings[name]
    del settings["engine"]["int8"]  # It moves a score by less than another seed does.
    for (section, name), value in _UNSET.items():
        if settings[section][name] is None:
            settings[section][name] = value
    return fingerprint(space, settings, *validation)
