"""`weakshot run`."""

from typing import Annotated

import typer

from weakshot.jobs.cli.options import (
    IMAGES_HELP,
    AddressOption,
    DryRunOption,
    Many,
    VerboseOption,
    config_of,
    option,
)
from weakshot.jobs.inputs.path_use import INPUT, NAME_OR_INPUT, OUTPUT, SOURCE


def run(
    context: typer.Context,
    web: Annotated[Many, option("SRC...", f"Web images, or an .npz. {IMAGES_HELP}"), SOURCE] = None,
    out: Annotated[str | None, option("RUN", "The folder for the results."), OUTPUT] = None,
    base: Annotated[str | None, option("SRC", "Clean images of other classes."), SOURCE] = None,
    clean: Annotated[
        str | None, option("SRC", "Verified images of the web classes."), SOURCE
    ] = None,
    val: Annotated[
        str | None, option("SRC", "Clean images to compare settings on."), SOURCE
    ] = None,
    test: Annotated[
        str | None, option("SRC", "Clean images to report accuracy on."), SOURCE
    ] = None,
    method: Annotated[
        str | None,
        option("NAME", "auto (the default), simtrans, simnoipro, gcn, plain, mlp and others."),
    ] = None,
    backbone: Annotated[
        str | None,
        option("NAME_OR_PATH", "From timm or Hugging Face. Default: dinov2-small."),
        NAME_OR_INPUT,
    ] = None,
    text_model: Annotated[
        str | None,
        option("NAME_OR_PATH", "Reads the class names. Default: SigLIP 2; or none."),
        NAME_OR_INPUT,
    ] = None,
    classes: Annotated[
        str | None, option("FILE", "The classes' names, synonyms and descriptions."), INPUT
    ] = None,
    image_size: Annotated[int | None, option("PX", "Default: the backbone's own.")] = None,
    finetune: Annotated[bool | None, typer.Option(help="Train the backbones too.")] = None,
    epochs: Annotated[int | None, option("N", "The classifier's passes over the data.")] = None,
    generalized: Annotated[bool | None, typer.Option(help="Classify the base classes too.")] = None,
    reviewed: Annotated[
        str | None, option("FILE", "Verdicts, as report.html saves them."), INPUT
    ] = None,
    other: Annotated[str | None, option("CLASS", "A catch-all, which need not look alike.")] = None,
    store: Annotated[
        str | None, option("DIR", "Stages to share. Default: RUN/store."), OUTPUT
    ] = None,
    workers: Annotated[int | None, option("N", "Processes. Default: one per GPU, or one.")] = None,
    address: AddressOption = None,
    seed: Annotated[int | None, option("N", "Default: 0.")] = None,
    profile: Annotated[bool | None, typer.Option(help="Write PyTorch traces to RUN.")] = None,
    config: Annotated[str | None, option("FILE.yaml", "Settings, which flags override.")] = None,
    settings: Annotated[
        Many, option("a.b=VALUE", "One setting; see `weakshot settings`.", "--set")
    ] = None,
    dry_run: DryRunOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Score web images and train a classifier on them. Run it again to resume."""
    resolved = config_of(context)
    from weakshot.jobs.output.display import Display
    from weakshot.jobs.output.summary import summarise
    from weakshot.jobs.run.finished import run_unless_finished

    display = Display()
    if not dry_run:
        typer.echo(summarise(run_unless_finished(resolved, display)))
        return
    from weakshot.jobs.run.plan import plan_run

    for note in plan_run(resolved, display, every_class=True).notes:
        display.say(f"Note: {note}")
