"""The `weakshot` command."""

import sys

from weakshot.core.errors import UsageError
from weakshot.jobs.cli import app


def main() -> None:
    try:
        app(prog_name="weakshot")
    except (UsageError, PermissionError) as error:
        from weakshot.jobs.display import inert

        print(f"Error: {inert(str(error))}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
