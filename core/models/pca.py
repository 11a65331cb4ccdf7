"""Principal components of features that arrive in chunks."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from weakshot.core.ops.matmul import linear


class Projection(nn.Module):
    """Projects features [B, D] onto principal components, giving [B, P]."""

    centre: Tensor
    components: Tensor

    def __init__(self, centre: Tensor, components: Tensor) -> None:
        """Take the mean [D], and the components [P, D] in order of falling variance."""
        super().__init__()
        self.register_buffer("centre", centre)
        self.register_buffer("components", components)

    def forward(self, features: Tensor) -> Tensor:
        return linear(features - self.centre, self.components)


def fit_projection(chunks: Iterable[Tensor], centre: Tensor, width: int) -> Projection:
    """Fit the first `width` components of chunks [n, D] about `centre` [D], in one pass."""
    scatter = centre.new_zeros(len(centre), len(centre), dtype=torch.float64)
    for chunk in chunks:
        centred = (chunk - centre).T
        scatter += linear(centred, centred)
    components = torch.linalg.eigh(scatter).eigenvectors.T.flip(0)[:width]
    # An eigenvector's sign is arbitrary, so fix it: its largest entry is positive.
    components *= components.gather(1, components.abs().argmax(1, keepdim=True)).sign()
    return Projection(centre, components.to(centre.dtype).contiguous())
