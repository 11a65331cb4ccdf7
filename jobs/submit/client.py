"""The submitting side: check the cluster, bundle the job, start it and follow it."""

import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from weakshot.core.errors import UsageError
from weakshot.data_pipes.sources.spec import parse_spec
from weakshot.data_pipes.storage.locations import locate
from weakshot.distributed.cluster import probe
from weakshot.distributed.cluster.capacity import CHECKED_RESOURCE
from weakshot.distributed.cluster.probe import Answer, Question, signature
from weakshot.distributed.cluster.ray_jobs import RayJobs, State
from weakshot.jobs.output.display import Display, inert
from weakshot.jobs.output.targets import RESUBMITTED
from weakshot.jobs.output.versions import COMMIT, commit
from weakshot.jobs.submit.request import Request
from weakshot.jobs.submit.requirements import lacking
from weakshot.jobs.submit.shipping import InputBundle, anchors

RESUBMISSIONS = 3
"""How often a job that was killed, or lost its node, is started again."""
_ON_EVERY_GPU = ("run", "tune", "reproduce")


class Options(NamedTuple):
    """The options of `submit` itself: --pip, --env, --driver-label, --wait and --dry-run."""

    pip: Sequence[str] = ()
    env: Sequence[str] = ()
    driver_labels: Sequence[str] = ()
    wait: bool = True
    dry_run: bool = False


def connect(address: str) -> RayJobs:
    """Return a client of the Jobs API at a Ray dashboard's URL."""
    locate(address)  # Refuses a URL that holds credentials.
    return RayJobs(address)


def submit(address: str, request: Request, options: Options, display: Display) -> int:
    """Check the cluster, ship the code and the inputs that it lacks, and run the request there.

    Returns:
        The job's exit status or, without `options.wait`, 0 as soon as it is submitted. A dry run
        returns 0 once every check has passed.
    """
    variables = _pairs("--env", [_from_here(text) for text in options.env])
    labels = _pairs("--driver-label", options.driver_labels)
    jobs = connect(address)
    with tempfile.TemporaryDirectory(prefix="weakshot-") as scratch:
        (folder := Path(scratch, "job")).mkdir()
        package, caches = Path(scratch, "weakshot"), shutil.ignore_patterns("__pycache__")
        shutil.copytree(Path(__file__).parents[2], package, ignore=caches)
        # Apart from the job's files, the code keeps its folder on a node from one job to the next,
        # and with it the kernels that Numba has compiled.
        runtime: dict[str, Any] = {"working_dir": str(folder), "py_modules": [str(package)]}
        runtime["env_vars"] = variables
        display.say(f"Checking the cluster at {address}")
        answer = _ask(jobs, folder, runtime, request, display, grows=not options.dry_run)
        if missing := lacking([answer["head"], *answer["others"]], options.pip):
            display.say(f"The image lacks {', '.join(missing)}. Ray installs that first.")
            runtime["pip"] = missing
        request = _with_inputs(request, answer, folder / "inputs.tar", display)
        variables |= {CHECKED_RESOURCE: answer["resource"], COMMIT: commit()}
        if request.command[0] in _ON_EVERY_GPU:  # Now, so that a lost node does not lower it.
            request.given.setdefault("workers", answer["default_workers"])
        if options.dry_run:
            print(inert(_rehearsal(request, answer, runtime, folder / "inputs.tar")))
            return 0
        (folder / "job.json").write_text(json.dumps(asdict(request), default=str))
        gpu = request.runs_alone and answer["resource"] == "GPU"
        if not labels and not answer["head"]["works"]:
            labels = {"ray.io/node-id": f"!{answer['head']['id']}"}
        for attempt in range(RESUBMISSIONS + 1):
            job = jobs.start("weakshot submitted", runtime, labels, gpu=gpu)
            display.say(f"Submitted {job}" + ". It starts when a GPU is free." * gpu)
            if not options.wait:
                print(job)
                return 0
            state = _follow_or_stop(jobs, job, display)
            if not state.lost or attempt == RESUBMISSIONS:
                break
            display.say(f"{job} was killed, or lost its node. It resumes as a new job.")
            variables[RESUBMITTED] = "1"
    return conclude(job, state, display)


def _rehearsal(request: Request, answer: Answer, runtime: dict[str, Any], inputs: Path) -> str:
    """Say what would be submitted. The variables' values are left out, since they may be secret."""
    with tarfile.open(inputs) as tar:
        shipped = [member.size for member in tar]
    workers = 1 if request.runs_alone else request.given.get("workers", 1)
    short = ". The rest would have to come from an autoscaler" * (workers > answer["slots"])
    facts = {
        "Command": f"weakshot {' '.join(request.command)}",
        **{f"  {name}": value for name, value in request.arguments().items()},
        "Nodes up": f"{1 + len(answer['others'])}, with {answer['slots']} {answer['resource']}s",
        "Workers": f"{workers}{short}",
        "To ship": f"{len(shipped):,} input files, {sum(shipped) / 2**20:.1f} MiB",
        "To install": ", ".join(runtime.get("pip", ["nothing"])),
        "Variables": ", ".join(sorted(runtime["env_vars"].keys() - {CHECKED_RESOURCE, COMMIT}))
        or "none",
    }
    return "\n".join([*(f"{name}: {fact}" for name, fact in facts.items()), "Nothing was started."])


def follow(jobs: RayJobs, job: str) -> State:
    """Print a job's log until it ends, and return its final state."""
    return jobs.follow(job, lambda text: print(inert(text), end="", file=sys.stdout, flush=True))


def conclude(job: str, state: State, display: Display) -> int:
    """Say how a job ended, and return its exit status."""
    display.say(f"{job} {state.name.lower()}" + f": {state.problem}" * bool(state.problem))
    return state.status or 0


def _follow_or_stop(jobs: RayJobs, job: str, display: Display) -> State:
    try:
        return follow(jobs, job)
    except KeyboardInterrupt:
        jobs.stop(job)
        display.say(f"Asked {job} to stop. The same command resumes it.")
        raise


def _ask(
    jobs: RayJobs,
    folder: Path,
    runtime: dict[str, Any],
    request: Request,
    display: Display,
    *,
    grows: bool,
) -> Answer:
    """Run a short probe job, which reports each node's packages and which paths it sees."""
    question: Question = {
        "inputs": [str(path) for _, spec in request.specs() for path in anchors(spec)],
        "outputs": [str(path) for _, spec in request.specs(outputs=True) for path in anchors(spec)],
        "workers": request.given.get("workers", 1),
        "gpus": request.uses_gpus,
        "grows": grows,
    }
    (folder / "job.json").write_text(json.dumps(question))
    job, parts = jobs.start(probe.__name__, runtime), list[str]()

    def keep(text: str) -> None:
        parts.append(text)
        for note in re.findall(f"{probe.NOTE}(.*)", text):
            display.say(note)

    try:
        state = jobs.follow(job, keep)
    except KeyboardInterrupt:  # Or it would go on asking for nodes.
        jobs.stop(job)
        raise
    log, mark, line = "".join(parts).partition(probe.MARK)
    if state.status or not mark:
        raise UsageError(
            "The cluster could not run a Python job. It takes `python` from the PATH that "
            f"`ray start` had, so activate Ray's environment first. {state.problem or log[-2000:]}"
        )
    jobs.forget(job)
    answer: Answer = json.loads(line.partition("\n")[0])
    if answer["refusal"]:
        raise UsageError(answer["refusal"])
    for path in answer["unshared"]:
        raise UsageError(
            f"The cluster's nodes do not all share and write {path}. Give a URL such as s3://..., "
            "or a folder that every node mounts."
        )
    return answer


def _with_inputs(request: Request, answer: Answer, archive: Path, display: Display) -> Request:
    """Write to `archive` the inputs that some node does not see, and point the request at them."""
    nodes = [answer["head"], *answer["others"]]
    nodes = [node for node in nodes if node["works"]] or nodes[:1]

    def is_seen(path: Path) -> bool:
        there = {node["inputs"][str(path)] for node in nodes}
        return None not in there and (not path.exists() or there == {signature(path)})

    bundle, moved = InputBundle(), {}
    for use, spec in request.specs():
        if not all(map(is_seen, anchors(spec))):
            moved[str(spec)] = bundle.add(spec, is_source=use.is_source)
            display.say(f"Shipping {spec}")
    bundle.write(archive)
    return request.with_paths(lambda value: moved.get(str(parse_spec(value)), value))


def _from_here(text: str) -> str:
    return f"{text}={os.environ[text]}" if text in os.environ else text


def _pairs(flag: str, items: Sequence[str]) -> dict[str, str]:
    for item in items:
        if "=" not in item:
            raise UsageError(f"{flag} {item} has no value. Write {flag} {item}=VALUE.")
    return dict(item.split("=", 1) for item in items)
