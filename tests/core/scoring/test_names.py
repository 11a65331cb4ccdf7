"""Names as evidence, on made-up embeddings in which each class has a known direction."""

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score
from torch.nn.functional import normalize

from weakshot.core.models.kernel_ridge import KernelRidge
from weakshot.core.rng import generator
from weakshot.core.scoring.auto.decisions import OK, Beliefs, decide
from weakshot.core.scoring.auto.evidence.captions import Captions, caption_words
from weakshot.core.scoring.auto.evidence.membership import NAME, Membership
from weakshot.core.scoring.auto.evidence.names import Texts, check_names, name_fits
from weakshot.core.scoring.auto.evidence.rivals import Rivals
from weakshot.core.scoring.auto.evidence.typicality import typicality
from weakshot.core.scoring.auto.model import fit_auto
from weakshot.core.scoring.auto.rows import UNKNOWN, Labelling

WIDTH, SCALE = 64, 20
DIRECTIONS = normalize(torch.randn(300, WIDTH, generator=torch.Generator().manual_seed(1)))


class InMemory:
    def __init__(self, features):
        self.features = features

    def gather(self, work, *columns):
        return [
            part.cpu()
            for part in work(self.features, *(c.to(self.features.device) for c in columns))
        ]

    total = gather


def scrape(classes, size, related=0.0, unrelated=0.0):
    """Related images are partly their class, so that no other class claims them."""
    labels, luck = torch.arange(classes).repeat_interleave(size), torch.rand(classes * size)
    share = torch.where(luck < unrelated, 0, torch.where(luck > 1 - related, 0.35, 1))[:, None]
    others = DIRECTIONS[torch.randint(100, 300, labels.shape)]
    noise = 0.08 * torch.randn(len(labels), WIDTH)
    return (
        normalize(share * DIRECTIONS[labels] + (1 - share) * others + noise),
        labels,
        share[:, 0] < 1,
    )


def texts(classes):
    return Texts(
        SCALE * DIRECTIONS[:classes], SCALE * DIRECTIONS[60:70], torch.zeros(classes, 0, WIDTH)
    )


def decided(images, labels, evidence):
    count, classes = len(labels), int(labels.max()) + 1
    unknown, silent = torch.full((count,), UNKNOWN), torch.zeros(count, dtype=torch.bool)
    data = Labelling(classes, count, labels, unknown, silent, torch.arange(count))
    rows = InMemory(normalize(images - images.mean(0)))
    folds = data.folds(generator(0, "folds"))
    _, candidates, posterior = fit_auto(rows, WIDTH, data, folds, evidence, 0)
    return decide(Beliefs.of(candidates.classes, posterior), data)


def by_names(images, labels):
    classes, weights = int(labels.max()) + 1, torch.ones(len(labels))
    usable = check_names(images, labels, texts(classes).names)
    named = name_fits(InMemory(images), labels, weights, texts(classes), usable).fit
    centred = InMemory(normalize(images - images.mean(0)))
    return Membership({NAME: named, "look": typicality(centred, labels, weights, classes, named)})


def test_names_must_pick_out_their_own_images():
    images, labels, _ = scrape(9, 40, unrelated=0.7)
    names = texts(9).names
    assert check_names(images, labels, names).all()
    assert not check_names(images, labels, names.roll(1, 0)).any()
    assert not check_names(images, labels, SCALE * DIRECTIONS[70:79]).any()
    names[:2], names[2] = names[:2].flip(0), 0
    assert check_names(images, labels, names).tolist() == [False] * 3 + [True] * 6
    names[:7] = 0
    assert check_names(images, labels, names).tolist() == [False] * 7 + [True] * 2


def test_names_find_related_images_that_labels_do_not_betray():
    images, labels, wrong = scrape(8, 60, related=0.15, unrelated=0.05)
    plain, named = (decided(images, labels, kinds) for kinds in ([], [by_names(images, labels)]))
    assert f1_score(wrong, named.issue != OK) > max(0.9, f1_score(wrong, plain.issue != OK) + 0.15)
    assert abs(1 - named.score.mean() - wrong.float().mean()) < 0.03


def test_a_wrong_image_is_relabelled_only_if_the_other_name_fits_it():
    images, labels, wrong = scrape(8, 60, related=0.3)
    filed = torch.where(
        torch.arange(480) % 4 == 0, (labels + torch.randint(1, 8, (480,))) % 8, labels
    )
    fits = name_fits(
        InMemory(images), filed, torch.ones(480), texts(8), torch.ones(8, dtype=torch.bool)
    )
    before, after = (decided(images, filed, kinds) for kinds in ([], [Rivals(fits)]))
    flips, outliers = (filed != labels) & ~wrong, (filed != labels) & wrong
    assert torch.equal(before.score, after.score)
    assert (after.suggested == labels)[flips].float().mean() > 0.9
    moved = [(side.suggested == labels)[outliers].float().mean() for side in (before, after)]
    assert moved[1] < moved[0] / 2


def test_two_classes_are_enough():
    images, labels, wrong = scrape(2, 80, unrelated=0.5)
    assert f1_score(wrong, decided(images, labels, [by_names(images, labels)]).issue != OK) > 0.9


@pytest.mark.parametrize("classes", [2, 8])
def test_clean_images_stay_clean(classes):
    images, labels, _ = scrape(classes, 80)
    assert (decided(images, labels, [by_names(images, labels)]).issue != OK).float().mean() <= 0.02


def test_what_the_user_rules_out_fits_less_however_common_it_is(device):
    labels, weights = torch.arange(2).repeat_interleave(40), torch.ones(80)
    is_biscuit = torch.arange(80) < 30
    images = DIRECTIONS[labels] + 1.3 * is_biscuit[:, None] * DIRECTIONS[50]
    rows = InMemory(normalize(images + 0.03 * torch.randn(80, WIDTH)).to(device))
    unwanted = torch.stack([SCALE * DIRECTIONS[50:51], torch.zeros(1, WIDTH)])
    before, after = (
        name_fits(rows, labels, weights, given, torch.ones(2, dtype=torch.bool)).fit
        for given in (texts(2), texts(2)._replace(unwanted=unwanted))
    )
    assert (before - after)[is_biscuit].min() > 2
    assert torch.equal(before[~is_biscuit], after[~is_biscuit])


def test_a_sample_stands_in_for_images_that_the_text_model_has_not_seen(device):
    images, labels, wrong = scrape(6, 150, related=0.2, unrelated=0.1)
    features = (images @ torch.randn(WIDTH, 48)).to(device)
    seen = torch.arange(len(labels)) % 3 == 0
    inferred = KernelRidge.fit(features[::3], images[::3].to(device))(features).cpu()
    assert roc_auc_score(~wrong[~seen], (inferred * DIRECTIONS[labels]).sum(1)[~seen]) > 0.98


def test_captions_count_as_far_as_their_words_go_with_wrong_images():
    images, labels, wrong = scrape(8, 80, related=0.15, unrelated=0.15)
    images = normalize(images + 0.25 * torch.randn_like(images))
    luck = np.random.default_rng(0).random(len(labels))

    def auroc(telling):
        kinds = []
        if telling is not None:
            captions = np.where(telling, "easy recipe, 10 minutes", "Fresh from the garden")
            kinds = [Captions(caption_words(captions, labels.tolist(), [()] * 8))]
        return roc_auc_score(~wrong, decided(images, labels, kinds).score)

    without = auroc(None)
    assert auroc(wrong.numpy() ^ (luck < 0.1)) > without + 0.02
    assert auroc(luck < 0.3) == pytest.approx(without, abs=0.005)
