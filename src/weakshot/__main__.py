"""The `weakshot` command."""

import atexit
import gc
import sys
from weakshot.benchmarks import cli as bench
from weakshot.core.errors import UsageError
from weakshot.data_pipes.threads import limit_thread_pools
from weakshot.distributed.runtime.signals import Stopped
from weakshot.distributed.runtime.signals import on_signals
from weakshot.jobs.cli.app import build_app




app = build_app()
app.add_typer(bench.app, name="bench")


def main() -> None:
    atexit.register(gc.freeze)  # Or Python spends a second on torch's objects as it leaves.
    limit_thread_pools()
    try:
        with on_signals():
            app(prog_name="weakshot")
    except Stopped:
        print("Stopped by SIGTERM. Work is kept, and the same command resumes.", file=sys.stderr)
        raise
    except (UsageError, OSError) as error:
        from weakshot.jobs.output.display import inert

        mistake = isinstance(error, UsageError | PermissionError | FileNotFoundError)
        remedy = "" if mistake else ". Finished work is kept: mend that, and the same command resumes."
        print(f"Error: {inert(str(error))}{remedy}", file=sys.stderr)
        sys.exit(2 if mistake else 1)


if __name__ == "__main__":
    main()


