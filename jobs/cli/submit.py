"""The commands for clusters and searches. Each imports what it needs when it runs."""

import inspect
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from weakshot.core.errors import UsageError
from weakshot.jobs.cli.run import ManyWebSources, app, config_of, option, path_of, run, source_of

_Many = list[str] | None


@app.command()
def submit(
    context: typer.Context,
    address: Annotated[str, option("URL", "Ray's dashboard, such as http://head:8265.")],
    command: Annotated[_Many, typer.Argument(metavar="-- COMMAND...", show_default=False)] = None,
    wait: Annotated[bool, typer.Option(help="Stream the log, and exit as the job does.")] = True,
    pip: Annotated[_Many, option("REQUIREMENT", "Install this too, if it is lacking.")] = None,
    env: Annotated[_Many, option("NAME[=VALUE]", "For the job. The dashboard shows it.")] = None,
    driver_label: Annotated[_Many, option("KEY=VALUE", "The nodes that may lead the job.")] = None,
    status: Annotated[str | None, option("JOB", "Print a job's state.")] = None,
    logs: Annotated[str | None, option("JOB", "Print a job's log.")] = None,
    stop: Annotated[str | None, option("JOB", "Have a job checkpoint and stop.")] = None,
) -> None:
    """Run any weakshot command on a Ray cluster. The token comes from RAY_AUTH_TOKEN."""
    from weakshot.jobs.output.display import Display, inert
    from weakshot.jobs.submit import client, request

    if sum(map(bool, (command, status, logs, stop))) != 1:
        raise UsageError("Give one of `-- COMMAND...`, --status JOB, --logs JOB and --stop JOB.")
    display, job = Display(), status or logs or stop
    if job is None:
        parsed = request.parse(context.find_root().command, command or [])
        options = client.Options(pip or (), env or (), driver_label or (), wait)
        raise typer.Exit(client.submit(address, parsed, options, display))
    jobs = client.connect(address)
    if logs and wait:
        raise typer.Exit(client.conclude(job, client.follow(jobs, job), display))
    if logs:
        typer.echo(inert(jobs.log(job)), nl=False)
        return
    if stop:
        jobs.stop(job)
    state = jobs.follow(job, len) if stop and wait else jobs.state(job)
    typer.echo(state.name + f" (exit status {state.status})" * (state.name == "FAILED"))


@app.command(hidden=True)
def submitted(file: Path) -> None:
    """What `submit` starts on the cluster."""
    from weakshot.jobs.submit.entry import run_submitted

    run_submitted(app, file)


@app.command()
def doctor(
    context: typer.Context,
    address: Annotated[str | None, option("RAY", "A cluster, or its dashboard's URL.")] = None,
    storage: Annotated[_Many, option("DIR", "A folder or URL that every node needs.")] = None,
) -> None:
    """Check versions, GPUs, the decoder, the kernel and storage, here or on each node."""
    locations = [path_of(value) for value in storage or ()]
    if address and address.startswith(("http://", "https://")):
        submit(context, address, ["doctor", *(f"--storage={own}" for own in locations)])
    from weakshot.jobs.tools.doctor import doctor

    report, healthy = doctor(address, locations)
    typer.echo(report)
    raise typer.Exit(int(not healthy))


def _with_the_options_of_run(command: Any) -> Any:
    """They arrive as its keyword arguments."""
    own = [*inspect.signature(command).parameters.values()][:-1]
    shared = [*inspect.signature(run).parameters.values()][1:]
    command.__signature__ = inspect.Signature([*own, *shared])
    command.__annotations__ |= run.__annotations__
    return command


@app.command(cls=ManyWebSources)
@_with_the_options_of_run
def tune(
    context: typer.Context,
    space: Annotated[str | None, option("NAME_OR_FILE", "simtrans, simnoipro, or YAML.")] = None,
    vary: Annotated[_Many, option("a.b=VALUES", "1,2,5 or 0.1..1 or '1e-4..1 log'.")] = None,
    search: Annotated[Literal["random", "grid", "optuna"], typer.Option()] = "random",
    trials: Annotated[int | None, option("N", "Default: 20, or the whole grid.")] = None,
    asha: Annotated[
        bool | None, typer.Option(help="Stop weak trials early. Default: with --finetune.")
    ] = None,
    metric: Annotated[Literal["top1", "top5", "balanced_top1"], typer.Option()] = "top1",
    validate: Annotated[
        Literal["val", "base", "shots"] | None,
        typer.Option(help="What to score on. Default: --val, or else what suits the method."),
    ] = None,
    val_classes: Annotated[str | None, option("FILE", "Search on these classes alone.")] = None,
    val_web: Annotated[str | None, option("SRC", "Web images of some base classes.")] = None,
    trial_workers: Annotated[int, typer.Option(metavar="N", min=1, help="Of --workers.")] = 1,
    **flags: Any,
) -> None:
    """Search settings with Ray Tune, on validation data only. Run it again to resume."""
    config = config_of(context)
    from weakshot.jobs.output.display import Display
    from weakshot.jobs.tune.search import Search, search_settings
    from weakshot.jobs.tune.space import read_space

    chosen = None if val_classes is None else path_of(val_classes)
    more = None if val_web is None else str(source_of([val_web])[0])
    how = Search(search, trials, asha, metric, validate, chosen, more, trial_workers)
    varied = read_space(space, vary or [])
    typer.echo(search_settings(config, varied, how, Display(), dry_run=flags["dry_run"]))
