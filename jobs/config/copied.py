"""A config that weakshot wrote names its own run, so a copy of it must not overwrite that run."""

from typing import Any

from weakshot.core.errors import UsageError
from weakshot.data_pipes.sources.spec import Spec, parse_spec
from weakshot.data_pipes.storage.locations import Location, lineage, locate
from weakshot.jobs.output.run_files import MARKER


def follow_copy(
    file: Location, written_in: Location | None, paths: dict[str, Any], *, uses_its_out: bool
) -> dict[str, Any]:
    """Return a config's path settings, with those inside its run moved to where that now is.

    Args:
        file: A config that weakshot wrote, which may since have been moved or copied.
        written_in: The folder that the file records. Files of version 0.1.0 record none.
        paths: The file's settings that hold paths.
        uses_its_out: Whether the command gives no --out. A copy whose `out` is another run's
            directory is then refused.
    """
    folder, out = file.parent, locate(str(paths["out"])) if "out" in paths else None
    if written_in is None and out is not None and _is_copy(file, out / file.name):
        written_in = out
    if written_in is not None and (folder / MARKER).exists():
        return {name: _moved(value, written_in, folder) for name, value in paths.items()}
    # An `out` outside the recorded folder is one that the user typed.
    if not uses_its_out or out is None or (written_in or out) not in lineage(out):
        return paths
    is_original = file in (out / "config.yaml", out.parent / "best.yaml")
    if not is_original and (out / "metrics.json").exists():
        raise UsageError(
            f"{file} may be a copy of another run's config, and would overwrite {out}. Say where "
            "the results go with --out."
        )
    return paths


def _is_copy(file: Location, original: Location) -> bool:
    return original.is_file() and original.read_bytes() == file.read_bytes()


def _moved(value: Any, old: Location, new: Location) -> Any:
    if isinstance(value, list):
        return [_moved(item, old, new) for item in value]
    if not isinstance(value, str):
        return value

    def moved(path: str) -> str:
        return str(new) + path.removeprefix(str(old)) if f"{path}/".startswith(f"{old}/") else path

    spec = parse_spec(value)
    options = {name: moved(text) for name, text in spec.options.items()}
    return str(Spec(locate(moved(str(spec.location))), options))
