"""Write one of everything that users store, with the weakshot that is installed.

    python tests/stored/write_fixture.py tests/stored/vN.tar.xz

Run it once, at the release that introduces a format version, and never rewrite an archive: its
whole worth is that older code made it. v1.tar.xz is from commit 01ae3a3. It is an archive because
a store knows its sources by their modification times, which git does not keep.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

import weakshot

# Runs record absolute paths, so the tests unpack an archive where it was written.
ROOT = Path("/tmp/weakshot-stored")
CLASSES = ("heron", "ibis", "Löffler")
REVIEW = """source,verdict,new_label
heron/0.jpg,wrong,
heron/1.jpg,relabel,ibis
ibis/5.jpg,right,
"""
COMMON = ["--web=shards", "--test=test", "--image-size=32", "--set=engine.precision=float32"]
FINETUNE = [*COMMON, "--backbone=resnet", "--finetune", "--set=train.batch_size=16"]
FINETUNE += ["--set=train.lr=0.03"]


def write_images(folder, count, seed):
    """Patchworks whose colours depend on the class. Each class's second shows the next class."""
    rng = np.random.default_rng(seed)
    for number, name in enumerate(CLASSES):
        (folder / name).mkdir(parents=True)
        for index in range(count):
            wrong = {0: 99 + number, 1: (number + 1) % 3} if folder.name == "web" else {}
            colours = np.random.default_rng(wrong.get(index, number)).integers(0, 256, (3, 3, 3))
            detail = np.kron(rng.normal(0, 25, (9, 9, 3)), np.ones((4, 4, 1)))
            pixels = np.kron(colours, np.ones((12, 12, 1))) + detail
            file = folder / name / f"{index}.jpg"
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file)
            os.utime(file, (1e9, 1e9))  # Whole seconds survive the archive exactly.


def write_backbones():
    """The default architectures of both libraries, at a few thousand parameters."""
    torch.manual_seed(0)
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=8, image_size=32
    )
    transformers.Dinov2Model(config).save_pretrained("dinov2")
    Path("dinov2/preprocessor_config.json").write_text(json.dumps({"size": 32}))
    options = {"channels": [4, 4, 8, 16], "stem_width": 8}
    Path("resnet").mkdir()
    net = timm.create_model("test_resnet", **options)
    for _ in range(50):  # Without fitted BatchNorm statistics, all images would look alike to it.
        net(torch.randn(8, 3, 3, 3).repeat_interleave(11, 2).repeat_interleave(11, 3))
    save_file(net.state_dict(), "resnet/model.safetensors")
    about = {"architecture": "test_resnet", "model_args": options}
    Path("resnet/config.json").write_text(json.dumps(about))


def start(*arguments):
    return subprocess.Popen([sys.executable, "-m", "weakshot", *arguments])


def run(*arguments):
    assert start(*arguments).wait() == 0


def write_interrupted():
    """A run that SIGTERM stopped at a checkpoint, and the model that it should end with."""
    options = [*FINETUNE, "--method=plain", "--epochs=20"]
    command = start("run", *options, "--out=interrupted")
    while not [*Path().glob("interrupted/tensorboard/running/train*/*")]:
        time.sleep(0.01)
    command.send_signal(signal.SIGTERM)
    assert command.wait() == 143
    run("run", *options, "--out=uninterrupted")
    shutil.rmtree("uninterrupted/store")


def main(archive):
    ROOT.mkdir()
    os.chdir(ROOT)
    for seed, (role, count) in enumerate({"web": 16, "clean": 3, "test": 4}.items()):
        write_images(Path(role), count, seed)
    Path("web/ibis/broken.jpg").write_text("<html>")
    os.utime("web/ibis/broken.jpg", (1e9, 1e9))
    Path("review.csv").write_text(REVIEW)
    write_backbones()
    run("pack", "web", "--out=shards")
    frozen = ["--web=web", *COMMON[1:], "--clean=clean", "--backbone=dinov2"]
    run("run", *frozen, "--reviewed=review.csv", "--out=frozen")
    run("run", *FINETUNE, "--epochs=10", "--out=finetuned")
    search = ["--vary=train.lr=1e-4..1e-1 log", "--search=optuna", "--trials=2", "--validate=shots"]
    run("tune", *frozen, *search, "--epochs=3", "--out=search")
    write_interrupted()
    images, expected = sorted(Path("test").glob("*/*")), {}
    for name in ("frozen", "finetuned", "uninterrupted"):
        expected[name] = weakshot.load(name).probabilities(images).tolist()
        run("export", name, f"--out={name}-export.csv")
    Path("probabilities.json").write_text(json.dumps(expected))
    with tarfile.open(archive, "w:xz") as tar:
        tar.add(ROOT, ".")
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
