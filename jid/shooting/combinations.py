"""The products, ratios and sums of unknowns that stay put along every undetermined direction."""

import itertools
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from jid.runtime.arrays import ratio

_MOST_PARTS, _MOST_TRIES, _LARGEST_POWER = 4, 3_000, 4


def combinations(
    names: Sequence[str], points: np.ndarray, nulls: np.ndarray, tolerance: float
) -> list[str]:
    """The shortest independent ones that a search finds.

    `nulls`, of shape `(points, directions, names)`, holds orthonormal relative changes that no
    sensor sees at each of the `points`. A product ∏ θᵃ is determined if a is normal to them all,
    and a sum Σ aθ if aθ is. One point can seldom tell a sum from a product, but small whole
    numbers can.
    """
    free = np.flatnonzero(np.abs(nulls).max(axis=(0, 1), initial=0.0) > tolerance).tolist()
    kinds: list[tuple[np.ndarray, Callable[..., str]]] = [(points**0, _product), (points, _sum)]
    sizes = range(2, _MOST_PARTS + 1)
    subsets = itertools.chain.from_iterable(itertools.combinations(free, k) for k in sizes)
    found: list[str] = []
    gradients = np.zeros((0, len(names)))
    for subset in map(list, itertools.islice(subsets, _MOST_TRIES)):
        if len(found) >= len(free) - nulls.shape[1]:
            break
        for units, write in kinds:
            scaled = ratio(units[:, subset], np.abs(units[:, subset]).max(axis=1, keepdims=True))
            matrix = (nulls[..., subset] * scaled[:, None]).reshape(-1, len(subset))
            weights = _whole(np.linalg.svd(matrix)[2][-1])
            if weights is None or np.any(
                np.abs(matrix @ weights) > tolerance * np.abs(matrix).max() * np.abs(weights).max()
            ):
                continue
            gradient = np.zeros(len(names))
            gradient[subset] = weights * scaled[0]
            more = np.vstack([gradients, gradient])
            if np.linalg.matrix_rank(more, tol=1e-8) == len(more):
                gradients = more
                found.append(write([names[k] for k in subset], weights))
    return found


def _whole(vector: np.ndarray) -> np.ndarray | None:
    """Small whole numbers, none zero, in nearly these proportions. Most are positive."""
    shares = [Fraction(v).limit_denominator(_LARGEST_POWER) for v in vector / np.abs(vector).max()]
    common = np.lcm.reduce([share.denominator for share in shares])
    whole = np.array([int(share * common) for share in shares])
    sign = np.sign(np.sign(whole).sum() + np.sign(whole[0]) / 2)
    return whole * int(sign) if whole.all() and common <= _LARGEST_POWER else None


def _product(names: Sequence[str], powers: np.ndarray) -> str:
    text = ""
    for name, power in sorted(zip(names, powers, strict=True), key=lambda pair: pair[1] < 0):
        text += "/" if power < 0 else "*"
        text += f"{name}^{abs(power)}" if abs(power) > 1 else name
    return text.removeprefix("*")


def _sum(names: Sequence[str], weights: np.ndarray) -> str:
    text = ""
    for name, weight in sorted(zip(names, weights, strict=True), key=lambda pair: pair[1] < 0):
        text += " - " if weight < 0 else " + "
        text += f"{abs(weight)}*{name}" if abs(weight) > 1 else name
    return text.removeprefix(" + ")
