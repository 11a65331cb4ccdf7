import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from weakshot.core.scoring.review import SCALE, learner
from weakshot.core.scoring.review.learner import Answers, flagged, questions, rescore
from weakshot.core.scoring.review.likeness import look_alike_groups, units


def scrape(classes=6, each=60, width=32):
    """A fifth of each class shares a look that the user does not want, and the run did not mind."""
    rng = np.random.default_rng(0)
    labels, unwanted = np.repeat(np.arange(classes), each), np.arange(classes * each) % 5 == 0
    *centres, look = rng.normal(size=(classes + 1, width))
    x = np.array(centres)[labels] + 1.5 * unwanted[:, None] * look
    x += 0.5 * rng.normal(size=x.shape)
    features = (SCALE * x / np.linalg.norm(x, axis=1, keepdims=True)).round().astype(np.int8)
    return features, labels, rng.uniform(0.6, 0.9, len(x)).astype(np.float32), unwanted


def test_it_is_the_ridge_logistic_regression_that_the_kernel_stands_for():
    features, labels, scores, unwanted = scrape(3, 20, 8)
    rows, x, z = np.arange(0, 60, 2), units(features), logit(scores.astype(float))
    own = np.eye(3)[labels]
    x = x - own @ ((own.T * scores) @ x / (own.T @ scores)[:, None])
    parts = {
        learner.SHIFT: np.ones((60, 1)),
        learner.SLOPE: z[:, None],
        learner.CLASS_SHIFT: own,
        learner.SHARED_DIRECTION: x,
        learner.CLASS_DIRECTION: (own[:, :, None] * x[:, None]).reshape(60, -1),
    }
    design = np.hstack([variance**0.5 * part for variance, part in parts.items()])

    def loss(w):
        return w @ w / 2 + np.logaddexp(0, (2 * unwanted - 1) * (z + design @ w))[rows].sum()

    wanted = expit(z + design @ minimize(loss, np.zeros(design.shape[1])).x)
    found = rescore(features, labels, scores, Answers(rows, ~unwanted[rows]))
    np.testing.assert_allclose(found, wanted, atol=2e-3)


def test_what_is_unwanted_in_some_classes_is_found_in_the_others():
    features, labels, scores, unwanted = scrape()
    rows, others = np.flatnonzero(labels < 3), labels >= 3
    found = rescore(features, labels, scores, Answers(rows, ~unwanted[rows]))
    before, after = (roc_auc_score(unwanted[others], -each[others]) for each in (scores, found))
    assert before < 0.6 < 0.95 < after
    assert unwanted[flagged(found, others) & others].mean() > 0.9


def test_a_sample_of_many_answers_gives_nearly_their_scores(monkeypatch):
    features, labels, scores, unwanted = scrape(each=200)
    answers = Answers(np.arange(1000), ~unwanted[:1000])
    wanted = rescore(features, labels, scores, answers)
    monkeypatch.setattr(learner, "MAX_ANSWERS", 300)
    assert np.abs(rescore(features, labels, scores, answers) - wanted).mean() < 0.02


@pytest.mark.parametrize("score", [0, 1])
def test_answers_that_contradict_certain_scores_move_them(score):
    features, labels, scores, _ = scrape()
    answers = Answers(np.arange(100), np.full(100, not score))
    found = rescore(features, labels, np.full_like(scores, score), answers)
    assert np.abs(found - score)[:120].min() > 0.5


def test_questions_are_doubtful_allowed_and_unlike_each_other():
    features, _, scores, _ = scrape()
    features[:10], scores[:10], scores[10] = features[0], 0.51, 0.5
    asked = questions(features, scores, np.arange(360) != 10)
    assert (len({*asked}), (asked <= 10).sum(), asked[0] < 10) == (5, 1, True)
    assert sorted(questions(features, scores, np.arange(360) < 2)) == [0, 1]
    assert not len(questions(features, scores, np.zeros(360, bool)))


def test_no_group_mixes_two_looks():
    features, labels, _, unwanted = scrape()
    groups, kinds = look_alike_groups(features[labels == 0]), unwanted[labels == 0]
    assert {*groups[kinds]}.isdisjoint(groups[~kinds])
    assert look_alike_groups(features[:1]).tolist() == [0]
