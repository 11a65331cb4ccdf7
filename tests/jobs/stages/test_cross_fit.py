"""Scoring again on fine-tuned features."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml

from weakshot.jobs.methods import auto
from weakshot.jobs.stages import classifier, cross_fit

TUNED = {"method": "auto", "finetune": True, "epochs": 1, "train__batch_size": 16}


def test_no_image_is_judged_by_a_network_that_trained_on_it(
    run_task, write_classes, tmp_path, monkeypatch
):
    trained, embedded, joined = {}, {}, {}
    train, embed, fitted = classifier.training_stage, cross_fit.embed, auto.cross_fitted

    def watch_training(*arguments, streams, samples, **more):
        network = train(*arguments, streams=streams, samples=samples, **more)
        ids = samples["train"][0].column("id")
        trained[network.fingerprint] = {*ids[streams["train"].extras["weights"] > 0]}
        return network

    def watch_embedding(context, splits, config, role, network, by):
        store = embedded[role, network.fingerprint] = embed(context, splits, config, role, network)
        return store

    monkeypatch.setattr(classifier, "training_stage", watch_training)
    monkeypatch.setattr(cross_fit, "embed", watch_embedding)
    monkeypatch.setattr(
        auto, "cross_fitted", lambda *given: joined.update(fitted(*given)) or joined
    )
    clean = write_classes(tmp_path / "clean", range(4), 3, seed=4)
    run = run_task(tmp_path / "run", clean=clean, auto__rescore=True, **TUNED)

    assert {role for role, _ in embedded} == {"web", "clean", "base"}
    for (role, network), store in embedded.items():
        assert len(store) == len(joined[role]) // 2
        assert len(trained[network]) > 30
        assert trained[network].isdisjoint(store.column("id"))
        wanted = store.file.read(range(len(store))) - embedded["web", network].mean
        wanted /= np.linalg.norm(wanted, axis=1, keepdims=True)
        found = joined[role].file[joined[role].rows_of(store)][:, -len(store.mean) :]
        assert found == pytest.approx(wanted, abs=2e-3)
    assert run.metrics["feature_confusion"].keys() == {"frozen", "tuned"}
    assert {"score", "score again", "train classifier, half 2"} <= run.metrics["stages"].keys()


@pytest.mark.parametrize(
    ("confusions", "rescore", "stages", "kept"),
    [
        ([0.05], None, 1, 0),
        ([0.3], False, 1, 0),
        ([0.3, 0.1], None, 2, 1),
        ([0.3, 0.4], None, 2, 0),
    ],
)
def test_tuned_features_are_made_and_kept_only_where_they_help(
    run_task, tmp_path, monkeypatch, confusions, rescore, stages, kept
):
    scorings, score = [], auto.score_stage
    monkeypatch.setattr(auto, "confusion", lambda *_: confusions[len(scorings)])
    monkeypatch.setattr(auto, "score_stage", lambda *a: scorings.append(score(*a)) or scorings[-1])
    run = run_task(tmp_path / "run", base=None, auto__rescore=rescore, **TUNED)
    assert len(scorings) == stages
    assert {*pq.read_table(run.out / "scores.parquet")["score"].to_numpy()} == {
        *scorings[kept].column("score")
    }
    assert yaml.safe_load((run.out / "config.yaml").read_text())["augment"]["flip"] is False
