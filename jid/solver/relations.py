"""The dependencies among the terms, as sparse relations. This runs on the host, once for a fit."""

from collections.abc import Iterator

import numpy as np
import scipy.linalg

from jid.runtime.arrays import NumArray, is_traced, norm
from jid.runtime.backend import host_or_jit
from jid.solver.margins import SAFETY, VISIBLE
from jid.solver.rank import CLEAR, Spectrum, directions, spectrum
from jid.solver.scaling import Scaled, scale
from jid.solver.system import LinearSystem, require_system

_LONGEST_SPARSE = 48
_MOST_ORDERS = 60
_WORK_LIMIT = 3e7


def relations(system: LinearSystem) -> np.ndarray:
    """One row v for each missing rank, with Σ vᵢ·termᵢ = 0 to within the data's error.

    Where noise alone lowers the rank, a direction that the data plainly break is left out.
    The rows are independent, and the shortest that a search finds. The first entry of each that
    does not belong to the term `1` is one.

    Args:
        system: A system with known values, such as one from `assemble` outside `jit`.

    Returns:
        A NumPy array `(relations, terms)`, with no rows if the rank is full.
    """
    require_system(system, "relations")
    if is_traced(system):
        raise TypeError("relations needs known values; under jit, use the certificate's rank.")
    if system.blocks:
        pairs = zip(system.parts(), system.blocks, strict=True)
        places = np.eye(len(system.terms))
        return np.concatenate([relations(part) @ places[list(terms)] for part, (terms, _) in pairs])
    scaled, found, vectors = _analyse(system.with_readings(()))
    terms, rank = scaled.terms, int(found.rank)
    if rank == terms:
        return np.zeros((0, terms))
    null = np.linalg.qr(vectors[:, rank:])[0]
    random = np.random.default_rng(0)
    tries = int(min(_MOST_ORDERS, _WORK_LIMIT / (terms**2 * (terms - rank))))
    orders = [np.arange(terms), *(random.permutation(terms) for _ in range(tries))]
    candidates = [vector for order in orders for vector in _circuits(found, null, order)]
    candidates.sort(key=lambda vector: (np.count_nonzero(vector), np.flatnonzero(vector)[-1]))
    chosen = [candidates[index] for index in _independent(np.array(candidates), null)]
    chosen.sort(key=lambda vector: np.flatnonzero(vector)[-1])
    held = [v / scaled.scales[:terms] for v in chosen if _holds(scaled, v, system.terms)]
    return np.reshape([_normalised(vector, system.terms) for vector in held], (-1, terms))


@host_or_jit
def _analyse(system: LinearSystem) -> tuple[Scaled, Spectrum, NumArray]:
    scaled = scale(system)
    found = spectrum(scaled)
    return scaled, found, directions(found)


def _holds(scaled: Scaled, vector: np.ndarray, terms: tuple[str, ...]) -> bool:
    """Whether the columns themselves cancel, whatever their error was taken to be."""
    parts = scaled.columns[:, : len(terms)] * vector
    whole = np.pad(vector, (0, len(scaled.scales) - len(terms)))
    left, noise = norm(parts.sum(axis=1)), scaled.noise(whole[:, None])[0]
    if "1" in terms and not noise / SAFETY < left < SAFETY * noise:
        # An offset makes any term look constant, so only what varies counts, unless that is noise.
        constant = scaled.columns[:, terms.index("1")]
        parts = parts - np.outer(constant, constant @ parts)
    return bool(left <= max(VISIBLE * norm(parts).sum(), CLEAR * scaled.bound @ abs(whole)))


def _circuits(found: Spectrum, null: np.ndarray, order: np.ndarray) -> Iterator[np.ndarray]:
    """Take the terms that come late in `order` as dependent, and write each in as few others."""
    signal, error = np.asarray(found.signal), np.asarray(found.error)
    dependent = order[::-1][_pivots(null[order[::-1]])]
    basis = np.setdiff1d(order, dependent)
    inverse = np.linalg.pinv(signal[:, basis], rtol=0.0)
    for term in dependent:
        weights = inverse @ signal[:, term]
        ranked = basis[np.argsort(-np.abs(weights) / np.linalg.norm(inverse, axis=1))]
        whole = _vector(len(signal), term, basis, weights)
        floor = min(2 * np.linalg.norm(signal @ whole), VISIBLE)
        q, r = np.linalg.qr(signal[:, ranked[:_LONGEST_SPARSE]])
        shares = q.T @ signal[:, term]
        for count in range(len(r) + 1):
            weights = scipy.linalg.solve_triangular(r[:count, :count], shares[:count])
            short = _vector(len(signal), term, ranked[:count], weights)
            if np.linalg.norm(signal @ short) <= max(CLEAR * np.linalg.norm(error @ short), floor):
                whole = short
                break
        yield whole


def _vector(size: int, term: int, others: np.ndarray, weights: np.ndarray) -> np.ndarray:
    vector = np.zeros(size)
    vector[term], vector[others] = 1.0, -weights
    return vector


def _independent(vectors: np.ndarray, null: np.ndarray) -> list[int]:
    return _pivots(vectors @ null / np.linalg.norm(vectors, axis=1, keepdims=True))


def _pivots(rows: np.ndarray) -> list[int]:
    """A basis among the rows that prefers early ones, as long as they are not much weaker."""
    chosen = []
    for _ in range(rows.shape[1]):
        sizes = np.linalg.norm(rows, axis=1)
        pivot = int(np.argmax(sizes >= 0.05 * sizes.max()))
        unit = rows[pivot] / sizes[pivot]
        rows = rows - np.outer(rows @ unit, unit)
        chosen.append(pivot)
    return chosen


def _normalised(vector: np.ndarray, terms: tuple[str, ...]) -> np.ndarray:
    used = np.flatnonzero(vector)
    first = next((index for index in used if terms[index] != "1"), used[0])
    return vector / vector[first] + 0.0
