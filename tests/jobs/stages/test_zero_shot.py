"""Carrying an image-text model's knowledge over to the backbone's features."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.nn.functional import cosine_similarity, normalize

from weakshot.core.models.classifier import ClassifierHead
from weakshot.data_pipes.loader.features import open_features, write_features
from weakshot.data_pipes.samples import Samples
from weakshot.data_pipes.storage.store import Store
from weakshot.jobs.pipeline import RunContext
from weakshot.jobs.pipeline.zero_shot import ZeroShot
from weakshot.jobs.stages.words import sampling


@pytest.fixture
def stored(tmp_path):
    def store(name, features, labels, ids):
        text = pa.array(labels, pa.large_string())
        samples = Samples(pa.table({"id": ids, "source": text, "label": text}))
        (tmp_path / name).mkdir()
        write_features(tmp_path / name, samples, [features.numpy()], features.shape[1], name)
        return open_features(tmp_path / name)

    return store


def test_the_names_directions_are_found_without_labels_or_withheld_images(stored):
    features, turn = normalize(torch.randn(600, 8)), torch.linalg.qr(torch.randn(8, 8))[0]
    embeddings, ids = features @ turn, np.arange(600)
    embeddings[:200] *= -1
    labels = np.random.default_rng(0).choice([*"abc"], 600)
    web, seen = stored("web", features, labels, ids), stored("seen", embeddings, labels, ids)
    names = {"a": turn[0].numpy(), "c": turn[1].numpy()}
    found = ZeroShot(names, seen).directions(web, ids[:200], torch.zeros(8), [*"abc"])
    wanted = torch.eye(8)[0] - torch.eye(8)[1]
    assert cosine_similarity(found, wanted[None]).tolist() == pytest.approx([1, 0, -1], abs=0.01)


def test_a_head_leans_only_outside_training_and_keeps_that_when_stored():
    head = ClassifierHead(2, 2, torch.zeros(2), cosine=True, scale=20, lean=1 - torch.eye(2))
    head.linear.weight.data = torch.eye(2)
    image = torch.tensor([[1.0, 0]])
    assert head(image)[0].tolist() == pytest.approx([20, 0])
    restored = ClassifierHead.restore(head.state_dict())
    assert restored(image)[0].tolist() == pytest.approx([20 / 2**0.5] * 2)


def test_each_block_of_classes_is_inferred_from_its_own_sample(stored, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_FITTED", 200)
    features, ids, labels = torch.randn(1000, 4), np.arange(1000), np.repeat([*"abcde"], 200)
    # The two blocks map features in opposite ways, and the sample lacks the last class.
    targets, seen = normalize(features) * torch.tensor([[1]] * 400 + [[-1]] * 600), ids[:800:2]
    web = stored("web", features, labels, ids)
    sample = stored("seen", targets[seen], labels[seen], seen)
    found = sampling._infer(RunContext(Store(tmp_path / "store")), "web", web, web, sample)
    assert cosine_similarity(torch.from_numpy(found.file.read(range(1000))), targets).min() > 0.8


def test_every_class_of_a_large_set_gets_its_own_sample():
    labels = pa.array(np.repeat(np.arange(200), 50).astype(str), pa.large_string())
    web = Samples(pa.table({"id": np.arange(10_000), "label": labels}))
    assert {*sampling.even_sample(web).reshape(200, 50).sum(1)} == {30}
