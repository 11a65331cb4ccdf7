"""The Ray Jobs API, as `submit` uses it."""

import logging
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import requests
from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from weakshot.core.errors import UsageError
from weakshot.distributed.cluster.connect import environment

STOP_SECONDS = 120
"""What a stopped job gets to checkpoint. Ray's own 3 seconds are too few."""
_POLL_SECONDS = 1
_SILENT_SECONDS = 300  # How long the dashboard may be out of reach before we give up on it.
ANSWER_SECONDS = 15
"""The time limit on a request for a log.

The dashboard never answers one for a job whose node has lost power or its network.
"""
_LOG_ATTEMPTS = 3
_LOST = tuple(f"JOB_SUPERVISOR_ACTOR_{how}" for how in ("DIED", "START_FAILURE", "UNKNOWN_FAILURE"))
_NO_LOG = "Ray gave no log. Look for job-driver-{}.log among Ray's logs on each node."


class State(NamedTuple):
    """The state of a Ray job."""

    name: str
    """PENDING, RUNNING, SUCCEEDED, FAILED or STOPPED."""
    status: int | None
    """The exit status, as a shell would give it. None until the job has ended."""
    problem: str
    """What went wrong, where its log cannot say."""
    lost: bool
    """Whether its process or its node was killed."""


class _Client(JobSubmissionClient):
    """Ray's own sets no time limit on its requests."""

    def _do_request(self, method: str, endpoint: str, **options: Any) -> requests.Response:
        seconds = ANSWER_SECONDS if endpoint.endswith("/logs") else _SILENT_SECONDS
        return super()._do_request(method, endpoint, timeout=seconds, **options)


class RayJobs:
    """A client of the Ray dashboard at `address`. Its methods take a job's submission id."""

    def __init__(self, address: str) -> None:
        if not address.startswith(("http://", "https://")):
            raise UsageError(
                f"--address must be the URL of Ray's dashboard, such as http://head:8265, not "
                f"{address}."
            )
        self._address = address.rstrip("/")
        logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.ERROR)
        logging.getLogger("ray._private.runtime_env.packaging").setLevel(logging.ERROR)
        # Ray would let these variables overrule the address, and send the token there.
        with environment({"RAY_API_SERVER_ADDRESS": self._address}), self._explained():
            self._client = _Client(self._address, headers=_authorisation())

    def start(
        self,
        module: str,
        runtime: Mapping[str, Any],
        labels: Mapping[str, str] | None = None,
        *,
        gpu: bool = False,
    ) -> str:
        """Submit `python -m module job.json`, and return the job's id.

        Args:
            module: The module to run, in the job's working folder.
            runtime: Ray's runtime environment, whose working folder must hold job.json.
            labels: Selects the node that runs it. By default that is the head.
            gpu: Whether its process leases a GPU.
        """
        variables = {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS), **runtime.get("env_vars", {})}
        with self._explained():
            return self._client.submit_job(
                entrypoint=f"exec python -m {module} job.json",
                submission_id=f"weakshot-{secrets.token_hex(5)}",
                runtime_env={**runtime, "env_vars": variables},
                entrypoint_label_selector=dict(labels) if labels else None,
                entrypoint_num_gpus=1 if gpu else None,
            )

    def state(self, job: str) -> State:
        """Ask for the job's current state."""
        with self._explained(job):
            info = self._client.get_job_info(job)
        name, code = info.status.value, info.driver_exit_code
        if not info.status.is_terminal():
            return State(name, None, "", False)
        if name != "FAILED":
            return State(name, 0 if name == "SUCCEEDED" else 143, "", False)
        if code:
            # A negative code is a signal, which a shell reports as 128 plus its number. So 137 is
            # SIGKILL and 143 is SIGTERM.
            status = code if code > 0 else 128 - code
            return State(name, status, "", status in (137, 143))
        return State(name, 1, info.message or "", info.error_type in _LOST)

    def log(self, job: str) -> str:
        """Return the job's output so far, without Ray's own lines at its start."""
        return self._from_its_command(job).partition("\n")[2]

    def _from_its_command(self, job: str) -> str:
        """Empty until the job has started, or if Ray cannot find the log."""
        with self._explained(job):
            return self._client.get_job_logs(job).partition("Running entrypoint for job ")[2]

    def follow(self, job: str, write: Callable[[str], object]) -> State:
        """Pass new output to `write` until the job ends, and return its last state.

        A brief outage of the dashboard is waited out.
        """
        shown, heard_at, command, attempts = 0, time.monotonic(), "", _LOG_ATTEMPTS
        while True:
            state = None
            try:
                state = self.state(job)
                heard_at = time.monotonic()
                command, _, log = self._from_its_command(job).partition("\n")
                write(log[shown:])
                shown = max(shown, len(log))
            except ConnectionError:  # A log is lost with its node.
                if time.monotonic() - heard_at > _SILENT_SECONDS:
                    raise
                if (
                    state
                    and state.status is not None
                    and not state.lost
                    and (attempts := attempts - 1)
                ):
                    continue  # The end of the log has the results, so it is worth asking again.
            if state and state.status is not None:
                explained = command or shown or state.problem or state.name == "STOPPED"
                return state if explained else state._replace(problem=_NO_LOG.format(job))
            time.sleep(_POLL_SECONDS)

    def stop(self, job: str) -> None:
        """Ask the job to stop, without waiting. It has STOP_SECONDS to checkpoint."""
        with self._explained(job):
            self._client.stop_job(job)

    def forget(self, job: str) -> None:
        """Delete an ended job from the dashboard's list."""
        with self._explained(job):
            self._client.delete_job(job)

    @contextmanager
    def _explained(self, job: str | None = None) -> Iterator[None]:
        """Turn the client's errors into a `UsageError`, or a `ConnectionError` worth retrying."""
        try:
            yield
        except AuthenticationError:
            raise UsageError(
                f"{self._address} wants its token, and got no right one. Put it in RAY_AUTH_TOKEN, "
                "or name its file in RAY_AUTH_TOKEN_PATH."
            ) from None
        except (RuntimeError, ConnectionError, requests.RequestException) as error:
            if job is None:
                raise UsageError(
                    f"No Ray dashboard took the request at {self._address}. Is the head up, and "
                    f"its port forwarded? {error}"
                ) from None
            if "status code 404" in str(error):
                raise UsageError(f"{self._address} has no job {job}.") from None
            raise ConnectionError(f"{self._address} does not answer about {job}") from None


def _authorisation() -> dict[str, str]:
    """A header, since a job's command and environment are shown on the dashboard."""
    token, path = os.environ.get("RAY_AUTH_TOKEN"), os.environ.get("RAY_AUTH_TOKEN_PATH")
    token = (token or (Path(path).read_text("utf-8-sig") if path else "")).strip()
    if not (token.isascii() and token.isprintable()):  # The HTTP client's error would quote it.
        raise UsageError("The Ray token has a line break or a stray character in it.")
    return {"authorization": f"Bearer {token}"} if token else {}
