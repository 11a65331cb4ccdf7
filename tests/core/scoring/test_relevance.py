import pytest
import torch
from torch.nn.functional import normalize

from weakshot.core.ops.graphs.reciprocal import reciprocal_graph
from weakshot.core.ops.graphs.search import search
from weakshot.core.ops.kmeans import kmeans
from weakshot.core.scoring.relevance import reference, scorers
from weakshot.core.scoring.relevance.episodes import Episode
from weakshot.core.scoring.relevance.losses import group_weights, loss_weights
from weakshot.core.scoring.relevance.scorers import SCORERS, Options, relevance_of
from weakshot.core.scoring.relevance.stacked import fit_stacked
from weakshot.core.settings import RelevanceSettings, SimNoiProSettings

K = 8
SIZES = [(200, 5), (127, 1), (3, 2), (61, 20)]


def make(web, clean, dtype=torch.float64, device="cpu", width=21):
    """A class whose first third of web rows, and its clean ones, lie about one direction."""
    v = torch.randn(web + clean, width, dtype=dtype)
    v[: web // 3, 0] += 5
    v[web:, 0] += 5
    v = normalize(v, dim=1).to(device)
    return Episode(v[:web], v[web:], reciprocal_graph(search(v, K)))


def options(steps=100, rescale=False, **simnoipro):
    return Options(
        RelevanceSettings(steps=steps, rescale=rescale), SimNoiProSettings(**simnoipro), 3
    )


def literal(episode, method, settings):
    v, clusters = torch.cat([episode.web, episode.clean]), None
    found = search(v, min(K, len(v) - 1))
    similarity = found.similarity * (episode.graph is not None)
    if settings.simnoipro.grouping == "kmeans":
        members, centres = kmeans(episode.web, settings.simnoipro.groups, settings.seed)
        order = (
            torch.cosine_similarity(centres, episode.clean.mean(0, keepdim=True)).argsort().tolist()
        )
        spare = settings.simnoipro.groups - len(order)
        clusters = members.new_tensor([spare + order.index(m) for m in members.tolist()])
    affinity = reference.normalised_affinity(found.index.long(), similarity)
    return reference.relevance(v, len(episode.web), affinity, method, settings, clusters)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("gcn", options()),
        ("mlp", options(30)),
        ("simnoipro", options(beta=1)),
        ("simnoipro", options(30, alpha=1, alpha_order="falling", beta=0, groups=3)),
        ("simnoipro", options(30, grouping="kmeans")),
        ("simnoipro", options(30, minimise=True, alpha_order="equal")),
    ],
)
@pytest.mark.parametrize("batched", [False, True])
def test_the_gcn_equals_a_literal_one_for_each_class(
    method, settings, device, batched, monkeypatch
):
    if batched:  # The GPU's path, on any device.
        monkeypatch.setattr(scorers, "CLASS_BY_CLASS", set())
    episodes = [make(*size, device=device) for size in SIZES]
    if method == "mlp":
        episodes = [Episode(episode.web, episode.clean) for episode in episodes]
    wanted = [literal(episode, method, settings) for episode in episodes]
    torch.testing.assert_close(relevance_of(method, episodes, settings), wanted, rtol=0, atol=1e-7)


@pytest.mark.parametrize("grouping", ["windows", "kmeans"])
@pytest.mark.parametrize("size", SIZES)
def test_stacked_gcns_equal_a_literal_one_for_each_setting(size, grouping, device, monkeypatch):
    """The larger classes take several tiles, and the smaller ones a Gram matrix."""
    for name in ("TILE_VALUES", "CUDA_TILE_VALUES"):
        monkeypatch.setattr(f"weakshot.core.ops.tiles.{name}", 16 * 48 * 40)
    episode = make(*size, device=device, width=40)
    each = [options(20, alpha=a, beta=b, grouping=grouping) for a, b in ((1, 0), (0.05, 0.7))]
    weights = torch.tensor([loss_weights(one.simnoipro) for one in each], dtype=torch.float64).T
    wanted = torch.stack([literal(episode, "simnoipro", one) for one in each], dim=1)
    torch.testing.assert_close(fit_stacked(episode, weights, each[0]), wanted, rtol=0, atol=1e-7)


@pytest.mark.parametrize("width", [5, 128, 300])
def test_the_gcn_equals_a_literal_one_at_any_width(width):
    episode, settings = make(1100, 5, width=width), options(10)
    wanted = [literal(episode, "gcn", settings)]
    torch.testing.assert_close(relevance_of("gcn", [episode], settings), wanted, rtol=0, atol=1e-7)


@pytest.mark.parametrize("method", SCORERS)
def test_a_classs_scores_ignore_its_batch_mates_and_the_threads(method):
    episodes, settings = [make(*size, torch.float32) for size in SIZES], options(rescale=None)
    together, before = relevance_of(method, episodes, settings), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        alone = [relevance_of(method, [episode], settings)[0] for episode in episodes]
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(alone, together, rtol=0, atol=1e-4)


@pytest.mark.parametrize("method", sorted(set(SCORERS) - {"beta-weighting"}))
def test_relevant_rows_score_higher(method, device):
    (r,) = relevance_of(method, [make(300, 5, torch.float32, device)], options(rescale=True))
    assert (r.min(), r.max()) == (0, 1)
    assert (r[:100, None] > r[100:]).float().mean() > 0.8


def test_minimising_the_similarity_turns_the_order_round():
    (r,) = relevance_of("simnoipro", [make(300, 5)], options(minimise=True))
    assert (r[:100, None] > r[100:]).float().mean() < 0.3


def test_label_propagation_solves_its_system(device):
    episodes = [make(*size, device=device) for size in SIZES]
    for episode, r in zip(
        episodes, relevance_of("label-propagation", episodes, options()), strict=True
    ):
        a = episode.graph.matrix().to_dense()
        scale = a.sum(1).clamp_min(1e-300).rsqrt()
        system = torch.eye(len(a)).to(a) - 0.9 * scale[:, None] * a * scale
        y = (torch.arange(len(a)) >= len(r)).to(a)
        torch.testing.assert_close(
            r, torch.linalg.solve(system, y)[: len(r)].clamp(0, 1), rtol=0, atol=1e-6
        )


def test_the_simple_baselines():
    episode = make(50, 3)
    cosines = torch.cosine_similarity(episode.web, episode.clean.mean(0, keepdim=True))
    torch.testing.assert_close(
        relevance_of("similarity", [episode], options()), [cosines.clamp_min(0)]
    )
    (constant,) = relevance_of("beta-weighting", [episode], options(rescale=True))
    assert constant.tolist() == [RelevanceSettings().constant] * 50


def test_the_orders_of_alpha():
    orders = [
        SimNoiProSettings(groups=2, alpha=1, alpha_order=o) for o in ("rising", "equal", "falling")
    ]
    assert list(map(group_weights, orders)) == [[0.5, 1], [1, 1], [1, 0.5]]


def test_kmeans_ends_with_each_row_at_its_nearest_centre():
    x = torch.cat([torch.randn(40, 3) + 20 * shift for shift in range(3)])
    members, centres = kmeans(x, 3, 0)
    assert torch.equal(members, torch.cdist(x, centres).argmin(1))
    torch.testing.assert_close(centres, torch.stack([x[members == m].mean(0) for m in range(3)]))
