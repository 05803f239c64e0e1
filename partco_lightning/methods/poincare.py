"""The Poincaré ball of curvature -c, whose radius is 1 / sqrt(c) (Ganea et al., 2018).

Points and vectors are rows.
"""

from torch import Tensor

_SHORTEST = 1e-5
_RIM = 1 - 1e-3  # as a share of the radius; the rim itself is infinitely far


def exp_map(vectors: Tensor, c: float) -> Tensor:
    """The points that those vectors reach from the origin."""
    lengths = _lengths(vectors, c)
    return vectors * lengths.tanh().clamp_max(_RIM) / lengths


def log_map(points: Tensor, c: float) -> Tensor:
    """The inverse of `exp_map`."""
    lengths = _lengths(points, c)
    return points * lengths.atanh() / lengths


def add(x: Tensor, y: Tensor, c: float) -> Tensor:
    """Möbius addition."""
    xx, yy, xy = (c * (a * b).sum(dim=-1, keepdim=True) for a, b in ((x, x), (y, y), (x, y)))
    total = ((1 + 2 * xy + yy) * x + (1 - xx) * y) / (1 + 2 * xy + xx * yy + _SHORTEST)
    return total * (_RIM / _lengths(total, c)).clamp_max(1)


def distances(points: Tensor, c: float) -> Tensor:
    """(N, N), from dot products alone: the Möbius differences would be (N, N, dim)."""
    products = c * points @ points.T
    squares = products.diagonal()
    # A view can meet its own copy, where the root has no finite slope.
    apart = (squares[:, None] + squares - 2 * products).clamp_min(1e-7)
    room = 1 - squares
    return 2 / c**0.5 * (apart / (room[:, None] * room)).sqrt().asinh()


def _lengths(rows: Tensor, c: float) -> Tensor:
    """As shares of the radius."""
    return c**0.5 * rows.norm(dim=-1, keepdim=True).clamp_min(_SHORTEST)
