"""What identifies a search, so that only the same one adds to its stored trials."""

from dataclasses import replace

from weakshot.data_pipes.storage.files import fingerprint
from weakshot.jobs.config import Config
from weakshot.jobs.config.identity import identifying
from weakshot.jobs.stages.words.text_model import NO_MODEL
from weakshot.jobs.tune.space import Space


def identify(space: Space, config: Config, *validation: object) -> str:
    """Return the identity of a search over `space` from `config`, validated in that way."""
    text_model = None if config.text_model == NO_MODEL else config.text_model
    settings = identifying(replace(config, workers=None, address=None, text_model=text_model))
    return fingerprint(space, settings, *validation)
