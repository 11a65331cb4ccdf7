"""The public Python functions, which `weakshot` exports."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow as pa
    import torch

    from weakshot.jobs.inference.model import Classifier, FeatureClassifier
    from weakshot.jobs.output.run_files import Run

StrPath = str | PathLike[str]


def run(
    *,
    web: StrPath | Sequence[StrPath] | None = None,
    out: StrPath | None = None,
    base: StrPath | None = None,
    clean: StrPath | None = None,
    val: StrPath | None = None,
    test: StrPath | None = None,
    method: str | None = None,
    backbone: StrPath | None = None,
    text_model: StrPath | None = None,
    classes: StrPath | None = None,
    image_size: int | None = None,
    finetune: bool | None = None,
    epochs: int | None = None,
    generalized: bool | None = None,
    reviewed: StrPath | None = None,
    other: str | None = None,
    store: StrPath | None = None,
    workers: int | None = None,
    address: str | None = None,
    seed: int | None = None,
    profile: bool | None = None,
    config: StrPath | None = None,
    settings: Mapping[str, Any] | None = None,
    verbose: bool = False,
    quiet: bool = False,
) -> "Run":
    """Do what `weakshot run` does, and return the run's directory and metrics.

    Each keyword is the command's flag of that name. `web` and `out` are required, here or in the
    `config` file. A mistake raises `weakshot.UsageError`.

    Args:
        config: A YAML file of settings, which the other arguments override.
        settings: What `--set` would give, with dotted or nested names.
        verbose: Print the whole log, with times, levels and ranks.
        quiet: Print nothing. RUN/log.txt is written either way.
    """
    flags = {
        k: v for k, v in locals().items() if k not in ("config", "settings", "verbose", "quiet")
    }
    from weakshot.jobs.config import load_config
    from weakshot.jobs.output.display import Display
    from weakshot.jobs.output.logs import logging_to_console
    from weakshot.jobs.run.finished import run_unless_finished

    resolved = load_config(None if config is None else str(config), flags, settings)
    with logging_to_console(verbose=verbose, quiet=quiet):
        return run_unless_finished(resolved, Display(quiet=quiet))


def score(
    features: Any,
    labels: Any,
    *,
    base_features: Any = None,
    base_labels: Any = None,
    clean_features: Any = None,
    clean_labels: Any = None,
    method: str | None = None,
    other: str | int | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "pa.Table":
    """Score the labels of features that you already have. Nothing is downloaded or kept.

    Args:
        features: The web images' features [N, D], as an array, a tensor or lists.
        labels: Their given labels [N], all text or all numbers.
        base_features: Clean rows [B, D] of other classes.
        base_labels: Their classes [B].
        clean_features: Verified rows [K, D] of the web classes.
        clean_labels: Their classes [K].
        method: As `--method`. The default is `auto`.
        other: The label of a catch-all class.
        seed: As `--seed`.
        settings: What `--set` would give, with dotted or nested names.

    Returns:
        The columns of scores.parquet in the rows' order, with the row's number as `id`.
    """
    from weakshot.jobs.config import load_config
    from weakshot.jobs.run.arrays import score_arrays

    others = {"base": (base_features, base_labels), "clean": (clean_features, clean_labels)}
    arrays = {"web": (features, labels)}
    arrays |= {role: pair for role, pair in others.items() if any(a is not None for a in pair)}
    flags = {"method": method, "seed": seed, "other": None if other is None else str(other)}
    return score_arrays(load_config(None, flags, settings), arrays)


def load(
    path: StrPath, *, device: "str | torch.device | None" = None
) -> "Classifier | FeatureClassifier":
    """Open a run's model, on `device` or else on the GPU if there is one.

    It classifies images or, if the run's sources were .npz files, rows of such features.
    """
    from weakshot.data_pipes.storage.weights import describe
    from weakshot.jobs.inference.model import Classifier, FeatureClassifier, find_model

    folder = find_model(path)
    return (Classifier if describe(folder)["backbone"] else FeatureClassifier)(folder, device)
