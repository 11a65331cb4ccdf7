"""The commands. Each imports what it needs when it runs, so that help is quick."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from weakshot.core import __version__
from weakshot.core.errors import UsageError

if TYPE_CHECKING:
    from weakshot.data_pipes.sources.spec import Spec
    from weakshot.data_pipes.storage.locations import Location
    from weakshot.jobs.config.schema import Config

app = typer.Typer(
    help="Train image classifiers from noisy web images, and find the wrong ones.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


_IMAGES = "A folder per class, a zip, a table or WebDataset shards; local or a URL."
_Workers = Annotated[int | None, option("N", "Ray workers. Default: this process alone.")]
_Address = Annotated[str | None, option("RAY", "A Ray cluster that sees the same files or URLs.")]
_DryRun = Annotated[bool, typer.Option("--dry-run", help="Check the inputs, list them and stop.")]


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"weakshot {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


class ManyWebSources(TyperCommand):
    """Reads `--web a b` as `--web a --web b`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelt: list[str] = []
        for word in args:
            follows = spelt[-2:-1] == ["--web"] and not word.startswith("-")
            spelt += ["--web", word] if follows else [word]
        return super().parse_args(ctx, spelt)


@app.command(cls=ManyWebSources)
def run(
    context: typer.Context,
    web: Annotated[list[str] | None, option("SRC...", f"Web images, or an .npz. {_IMAGES}")] = None,
    out: Annotated[str | None, option("RUN", "The folder for the results.")] = None,
    base: Annotated[str | None, option("SRC", "Clean images of other classes.")] = None,
    clean: Annotated[str | None, option("SRC", "Verified images of the web classes.")] = None,
    val: Annotated[str | None, option("SRC", "Clean images to compare settings on.")] = None,
    test: Annotated[str | None, option("SRC", "Clean images to report accuracy on.")] = None,
    method: Annotated[
        str | None,
        option("NAME", "auto (the default), simtrans, simnoipro, gcn, plain, or a baseline."),
    ] = None,
    backbone: Annotated[
        str | None, option("NAME_OR_PATH", "From timm or Hugging Face. Default: dinov2-small.")
    ] = None,
    image_size: Annotated[int | None, option("PX", "Default: the backbone's own.")] = None,
    finetune: Annotated[bool | None, typer.Option(help="Train the backbones too.")] = None,
    epochs: Annotated[int | None, option("N", "The classifier's passes over the data.")] = None,
    generalized: Annotated[bool | None, typer.Option(help="Classify the base classes too.")] = None,
    reviewed: Annotated[str | None, option("FILE", "Verdicts, as report.html saves them.")] = None,
    other: Annotated[str | None, option("CLASS", "A catch-all, which need not look alike.")] = None,
    store: Annotated[str | None, option("DIR", "Stages to share. Default: RUN/store.")] = None,
    workers: Annotated[int | None, option("N", "Processes. Default: one per GPU, or one.")] = None,
    address: _Address = None,
    seed: Annotated[int | None, option("N", "Default: 0.")] = None,
    profile: Annotated[bool | None, typer.Option(help="Write PyTorch traces to RUN.")] = None,
    config: Annotated[str | None, option("FILE.yaml", "Settings, which flags override.")] = None,
    settings: Annotated[
        list[str] | None, option("a.b=VALUE", "One setting; see `weakshot settings`.", "--set")
    ] = None,
    dry_run: _DryRun = False,
) -> None:
    """Score web images and train a classifier on them. Run it again to resume."""
    resolved = config_of(context)
    from weakshot.jobs.cli.summary import summarise
    from weakshot.jobs.output.display import Display
    from weakshot.jobs.run.finished import run_unless_finished

    display = Display()
    if not dry_run:
        typer.echo(summarise(run_unless_finished(resolved, display)))
        return
    from weakshot.jobs.run.run import plan_run

    for note in plan_run(resolved, display, every_class=True).notes:
        display.say(f"Note: {note}")


@app.command()
def pack(
    source: Annotated[list[str], typer.Argument(metavar="SRC", help=_IMAGES)],
    out: Annotated[str, option("DIR", "A new folder for the shards.")],
    short_side: Annotated[int, typer.Option(metavar="PX", help="The cap; 0 for none.")] = 256,
    quality: Annotated[int, typer.Option(metavar="N", help="JPEG quality, 1 to 100.")] = 90,
    workers: _Workers = None,
    address: _Address = None,
    dry_run: _DryRun = False,
) -> None:
    """Pack images into WebDataset shards with a Parquet manifest. Run it again to resume."""
    from weakshot.data_pipes.packing.pack import ImageFormat
    from weakshot.jobs.output.display import Display
    from weakshot.jobs.run.host import task_workers
    from weakshot.jobs.tools.pack import pack_source

    form, pool = ImageFormat(short_side, quality), task_workers(workers, address)
    typer.echo(pack_source(source_of(source), path_of(out), form, pool, Display(), dry_run=dry_run))


@app.command()
def predict(
    model: Annotated[str, typer.Argument(metavar="RUN/model")],
    source: Annotated[
        list[str], typer.Argument(metavar="SRC", help="Any source of a run, or one image.")
    ],
    out: Annotated[str, option("FILE.csv", "Gets source, label and probability.")],
    top_k: Annotated[int, typer.Option(metavar="K", help="Labels to give for an image.")] = 1,
    threshold: Annotated[
        float, typer.Option(metavar="P", help="Below this probability, the label is `unknown`.")
    ] = 0,
) -> None:
    """Label images with a trained model."""
    from weakshot.jobs.inference.predict import predict
    from weakshot.jobs.output.display import Display

    where = (path_of(model), source_of(source), path_of(out))
    typer.echo(predict(*where, Display(), top_k=top_k, threshold=threshold))


@app.command(cls=ManyWebSources)
def export(
    run: Annotated[str, typer.Argument(metavar="RUN")],
    out: Annotated[str, option("PATH", "A new folder, a .csv or .parquet table, or a .onnx file.")],
    form: Annotated[
        str | None,
        option("NAME", "folders, shards, table or onnx. Default: as --out suggests.", "--format"),
    ] = None,
    min_score: Annotated[
        float, typer.Option(metavar="P", help="The least score to keep; 0 keeps all that trained.")
    ] = 0.5,
    web: Annotated[
        list[str] | None, option("SRC...", "Where the web images are now, if they have moved.")
    ] = None,
) -> None:
    """Write a run's cleaned web images, or its model as ONNX."""
    from weakshot.jobs.inference.export import export
    from weakshot.jobs.output.display import Display

    typer.echo(export(path_of(run), path_of(out), form, min_score, Display(), web))


@app.command()
def yfcc(
    metadata: Annotated[
        list[str],
        typer.Argument(metavar="METADATA...", help="Its files in order: .bz2, .gz or plain."),
    ],
    classes: Annotated[str, option("FILE", "A class a line, with any synonyms after commas.")],
    out: Annotated[str, option("TABLE", "A .parquet or .csv of url, label and more.")],
    lists: Annotated[
        list[str] | None,
        option("FILE", "Iscen et al.'s selection, in place of a search.", "--list"),
    ] = None,
    images: Annotated[
        str | None, option("DIR", "A copy of the photos. The table then is a SRC.")
    ] = None,
    workers: _Workers = None,
    address: _Address = None,
) -> None:
    """Select YFCC100M photos whose title, description or tags name a class."""
    from weakshot.jobs.output.display import Display
    from weakshot.jobs.run.host import task_workers
    from weakshot.jobs.tools.yfcc import Request, select_photos

    copy = None if images is None else path_of(images)
    request = Request(
        [*map(path_of, metadata)], path_of(classes), [*map(path_of, lists or [])], copy
    )
    typer.echo(select_photos(request, path_of(out), task_workers(workers, address), Display()))


@app.command()
def demo(out: Annotated[str, typer.Option(metavar="DIR")] = "runs/demo") -> None:
    """Run the main job on handwritten digits with planted noise."""
    from weakshot.jobs.output.display import Display
    from weakshot.jobs.tools.demo import run_demo

    typer.echo(run_demo(Path(out).expanduser().resolve(), Display()))


@app.command("settings")
def list_settings() -> None:
    """List every setting of --set and --config, with its default."""
    import json

    from weakshot.jobs.config.loading import DEFAULTS

    for name, value in DEFAULTS.items():
        typer.echo(f"{name}: {json.dumps(value)}")


def config_of(context: typer.Context) -> "Config":
    """From the options of `run`."""
    from weakshot.jobs.config.loading import DEFAULTS, load_config, parse_overrides

    given = context.params
    flags = {name: value for name, value in given.items() if name in DEFAULTS and value != ()}
    return load_config(given["config"], flags, parse_overrides(given["settings"] or []))


def path_of(value: str) -> "Location":
    from weakshot.data_pipes.storage.locations import locate

    if not value:
        raise UsageError("A path is empty. Is a shell variable unset?")
    return locate(value)


def source_of(values: list[str]) -> "list[Spec]":
    from weakshot.data_pipes.sources.kinds import gather
    from weakshot.data_pipes.sources.spec import parse_spec

    path_of(min(values))
    first, *others = gather([parse_spec(value) for value in values])
    if others:
        raise UsageError(f"Give one source, or tars of one folder. {others[0][0]} is a second.")
    return first
