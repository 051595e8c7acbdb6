"""The one measure of error that the self-check, the bridge's check and gradcheck go by."""

from torch import Tensor


def relative_error(got: Tensor, wanted: Tensor, scale: Tensor | None = None, dim: int | None = None) -> Tensor:
    """Returns the norm of the difference over `scale`, which is the norm of `wanted` by default. NaN stays NaN."""
    got, wanted = got.detach().double(), wanted.detach().double()
    return (got.to(wanted.device) - wanted).norm(dim=dim) / (wanted.norm(dim=dim) if scale is None else scale)
