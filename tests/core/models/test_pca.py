import torch

from weakshot.core.models.pca import fit_projection


def test_streamed_components_equal_those_of_the_svd():
    x = torch.randn(500, 7) * torch.arange(1, 8) @ torch.linalg.qr(torch.randn(7, 7)).Q + 30
    projection = fit_projection(x.split(128), x.mean(0), 3)
    centred = x.double() - x.double().mean(0)
    wanted = centred @ torch.linalg.svd(centred).Vh[:3].T
    torch.testing.assert_close(projection(x).abs().double(), wanted.abs(), rtol=0, atol=1e-3)
