import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from weakshot.core.ops.graphs import approximate
from weakshot.core.ops.graphs import search as searching
from weakshot.core.ops.graphs.reciprocal import reciprocal_graph, with_clean
from weakshot.core.ops.graphs.search import search, search_between


def unit(rows, width=12, device="cpu"):
    return normalize(torch.randn(rows, width), dim=1).to(device)


@pytest.fixture(params=["heaps", "topk"])
def small_tiles(request, monkeypatch):
    """Several tiles, through the CPU's selection and through the GPU's."""
    monkeypatch.setattr(searching, "TILE", {"cpu": 70, "cuda": 70})
    if request.param == "topk":
        monkeypatch.setattr(searching, "_offer_by_heap", searching._offer_by_topk)


def assert_nearest(found, similarities, k):
    """The right similarities, and distinct neighbours that have them: equal up to ties."""
    real = min(k, int(similarities.isfinite().sum(1).min()))
    index = found.index[:, :real].long()
    wanted = similarities.topk(real).values
    torch.testing.assert_close(found.similarity[:, :real].double(), wanted, rtol=0, atol=1e-6)
    torch.testing.assert_close(similarities.gather(1, index), wanted, rtol=0, atol=1e-6)
    assert all(len(set(row)) == real for row in index.tolist())
    assert (found.index[:, real:] == -1).all()


@pytest.mark.parametrize(("rows", "k"), [(1, 5), (2, 1), (7, 50), (71, 2), (200, 4), (333, 50)])
def test_search_is_exact(rows, k, small_tiles, device):
    x = unit(rows, device=device)
    assert_nearest(search(x, k), (x.double() @ x.double().T).fill_diagonal_(-torch.inf), k)


@pytest.mark.parametrize("k", [3, 9])
def test_search_between_serves_both_sides(k, small_tiles, device):
    x, y = unit(150, device=device), unit(201, device=device)
    of_x, of_y = search_between(x, y, k)
    assert_nearest(of_x, x.double() @ y.double().T, k)
    assert_nearest(of_y, y.double() @ x.double().T, k)


def test_copies_are_neighbours_but_no_row_is_its_own(small_tiles, device):
    x = unit(10, device=device).repeat(20, 1)
    found = search(x, 5)
    rows = torch.arange(200, device=device)[:, None]
    assert ((found.index % 10 == rows % 10) & (found.index != rows)).all()


def test_search_equals_faiss():
    faiss = pytest.importorskip("faiss")
    x = unit(1500, 64)
    similarity, index = faiss.knn(x.numpy(), x.numpy(), 51, faiss.METRIC_INNER_PRODUCT)
    found = search(x, 50)
    np.testing.assert_allclose(found.similarity, similarity[:, 1:], atol=1e-6)
    assert (found.index.numpy() == index[:, 1:]).mean() > 0.999


@pytest.mark.parametrize(("web", "clean", "k"), [(300, 5, 10), (300, 20, 3), (4, 2, 50), (1, 1, 1)])
def test_a_trials_graph_equals_one_built_from_scratch(web, clean, k, device):
    v = unit(web + clean, device=device)
    derived = reciprocal_graph(with_clean(v[:web], search(v[:web], k), v[web:]))
    cosines = (v.double() @ v.double().T).fill_diagonal_(-torch.inf)
    nearest = cosines.topk(min(k, len(v) - 1)).indices
    directed = torch.zeros_like(cosines).scatter(1, nearest, 1)
    wanted = cosines.clamp_min(0) * directed * directed.T
    torch.testing.assert_close(derived.matrix().to_dense().double(), wanted, rtol=0, atol=1e-6)


@pytest.mark.parametrize("jitter", [0, 1e-6, 1e-3, 1])
def test_an_edge_is_kept_if_both_ends_list_it_even_among_ties(jitter, small_tiles, device):
    copies = unit(12, device=device).repeat(15, 1)
    found = search(normalize(copies + jitter * torch.randn_like(copies), dim=1), 20)
    listed = copies.new_zeros(180, 180).scatter(1, found.index.long(), found.similarity) > 0
    assert torch.equal(reciprocal_graph(found).matrix().to_dense() > 0, listed & listed.T)


@pytest.mark.parametrize("in_int8", [False, approximate._VNNI])
def test_approximate_search_finds_most_neighbours_with_their_true_similarities(
    in_int8, small_tiles, device, monkeypatch
):
    monkeypatch.setattr(approximate, "_VNNI", in_int8)
    monkeypatch.setattr(approximate, "BLOCK_PROBES", 9000)
    x = normalize(torch.randn(3000, 8) @ torch.randn(8, 24), dim=1).to(device)
    x[:5] = x[5]
    found = approximate.search_approximately(x, 10)
    index, cosines = found.index.long(), (x @ x.T).fill_diagonal_(-torch.inf)
    torch.testing.assert_close(found.similarity, cosines.gather(1, index))
    assert (found.similarity.diff() <= 0).all()
    assert all(len(set(row)) == 10 for row in index.tolist())
    assert 0.95 < (found.similarity >= cosines.topk(10).values[:, -1:] - 1e-6).float().mean() < 1


def test_approximate_search_declines_rows_without_structure():
    assert approximate.search_approximately(normalize(torch.randn(2000, 256), dim=1), 10) is None
