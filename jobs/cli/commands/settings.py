"""`weakshot settings`."""

import typer


def list_settings() -> None:
    """List every setting of --set and --config, with its default."""
    import json

    from weakshot.jobs.config import DEFAULTS

    for name, value in DEFAULTS.items():
        typer.echo(f"{name}: {json.dumps(value)}")
