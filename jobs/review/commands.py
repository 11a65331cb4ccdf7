"""Long work in a process of its own, which keeps torch and its memory out of the server."""

import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any


class Command:
    """Runs `python -m` with these `arguments`, and follows what it prints.

    Args:
        kind: Names it to the browser.
        arguments: The module, and then its arguments.
        stages: The titles of the stages that it is expected to print, for the progress bar.
        when_ended: Called before `status` reports the end.
    """

    def __init__(
        self,
        kind: str,
        arguments: Sequence[str],
        stages: Collection[str] = (),
        when_ended: Callable[[], object] = lambda: None,
    ) -> None:
        self.kind, self._stages, self._reached = kind, stages, set[str]()
        self._line, self._began, self._when_ended = "Starting", time.monotonic(), when_ended
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        self._reader = threading.Thread(target=self._follow, daemon=True)
        self._reader.start()

    @property
    def is_running(self) -> bool:
        return self._reader.is_alive()

    def status(self) -> dict[str, Any]:
        """Return its state, its last line, and the share of its stages that it has reached."""
        is_running = self.is_running
        ended = "failed" if self._process.returncode else "done"
        return {
            "kind": self.kind,
            "state": "running" if is_running else ended,
            "line": self._line,
            "seconds": round(time.monotonic() - self._began),
            "share": len(self._reached) / (len(self._stages) + 1) if self._stages else None,
        }

    def stop(self) -> None:
        """End it as SIGTERM would end the command in a shell, and wait for that."""
        self._process.terminate()
        self._reader.join()

    def _follow(self) -> None:
        assert self._process.stdout is not None
        with self._process:
            for line in filter(None, map(str.strip, self._process.stdout)):
                self._line = line
                if (title := line.partition(": ")[0]) in self._stages:
                    self._reached.add(title)
        self._when_ended()
