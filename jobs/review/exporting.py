"""The process behind the app's Export button. Its arguments are RUN, the folder and the scores."""

import sys
from pathlib import Path

from weakshot.core.errors import UsageError
from weakshot.data_pipes.storage.files import read_table
from weakshot.data_pipes.storage.locations import locate
from weakshot.jobs.inference.export import export
from weakshot.jobs.output.display import Display
from weakshot.jobs.output.logs import logging_to_console

MIN_SCORE = 0.5
"""As `weakshot export` has it by default."""


def main(run: str, out: str, scores: str) -> None:
    try:
        with logging_to_console(verbose=False):
            table = read_table(Path(scores))
            print(export(locate(run), locate(out), None, MIN_SCORE, Display(), scores=table))
    except (UsageError, OSError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
