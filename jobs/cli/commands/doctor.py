"""`weakshot doctor`."""

from typing import Annotated

import typer

from weakshot.jobs.cli.commands.submit import submit
from weakshot.jobs.cli.options import Many, VerboseOption, option, path_of


def doctor(
    context: typer.Context,
    address: Annotated[str | None, option("RAY", "A cluster, or its dashboard's URL.")] = None,
    storage: Annotated[Many, option("DIR", "A folder or URL that every node needs.")] = None,
    verbose: VerboseOption = False,
) -> None:
    """Check versions, GPUs, the decoder, the kernel and storage, here or on each node."""
    locations = [path_of(value) for value in storage or ()]
    if address and address.startswith(("http://", "https://")):
        submit(context, address, ["doctor", *(f"--storage={location}" for location in locations)])
    from weakshot.jobs.tools.doctor import doctor

    report, healthy = doctor(address, locations)
    typer.echo(report)
    raise typer.Exit(int(not healthy))
