"""Shared fixtures. Nothing here may import more than the minimal GPU host has."""

import numpy as np
import pytest
import torch
from PIL import Image


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("ray"):
        pytest.importorskip("ray")
        pytest.importorskip("deepspeed")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device("cuda:0" if request.param == "cuda" else "cpu")


def _picture(kind, rng):
    """A noisy 3 × 3 patchwork whose colours depend on `kind`."""
    colours = np.random.default_rng(kind).integers(0, 256, (3, 3, 3))
    pixels = np.kron(colours, np.ones((12, 14, 1))) + rng.normal(0, 20, (36, 42, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@pytest.fixture(scope="session")
def write_classes():
    """write(folder, kinds, count, wrong=0): a folder per kind, whose first images are wrong."""

    def write(folder, kinds, count, wrong=0, seed=0):
        rng = np.random.default_rng(seed)
        for kind in kinds:
            (folder / f"kind{kind}").mkdir(parents=True, exist_ok=True)
            for index in range(count):
                name, shown = (
                    ("wrong", int(rng.integers(100, 999))) if index < wrong else ("right", kind)
                )
                _picture(shown, rng).save(folder / f"kind{kind}" / f"{name}{index}.jpg")
        return folder

    return write


@pytest.fixture(scope="session")
def task(tmp_path_factory, write_classes):
    """Four novel classes with a quarter of their web images wrong, and eight base classes."""
    root = tmp_path_factory.mktemp("task")
    write_classes(root / "web", range(4), 24, wrong=6)
    write_classes(root / "base", range(10, 18), 8, seed=1)
    write_classes(root / "test", range(4), 5, seed=2)
    write_classes(root / "everything", [*range(4), *range(10, 18)], 3, seed=3)
    return root


@pytest.fixture(scope="session")
def packed(tmp_path_factory, task):
    """The task's web images in five shards."""
    from weakshot.data_pipes import pack
    from weakshot.data_pipes.manifest import open_pack
    from weakshot.data_pipes.sources import list_folder

    folder = tmp_path_factory.mktemp("packed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pack, "SHARD_IMAGES", 20)
        pack.pack(list_folder(task / "web"), folder, short_side=256, quality=90)
    return open_pack(folder)
