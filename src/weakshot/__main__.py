"""The `weakshot` command."""

import sys

from weakshot.benchmarks import cli as bench
from weakshot.core.errors import UsageError
from weakshot.jobs.cli import app

app.add_typer(bench.app, name="bench")


def main() -> None:
    try:
        app(prog_name="weakshot")
    except (UsageError, OSError) as error:
        from weakshot.jobs.display import inert

        mistake = isinstance(error, UsageError | PermissionError | FileNotFoundError)
        remedy = "" if mistake else ". Finished work is kept: mend that, and the same command resumes."
        print(f"Error: {inert(str(error))}{remedy}", file=sys.stderr)
        sys.exit(2 if mistake else 1)


if __name__ == "__main__":
    main()
