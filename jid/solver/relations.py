"""The dependencies among the terms, as sparse relations. This runs on the host, once for a fit."""

import numpy as np

from jid.runtime.arrays import NumArray, is_traced, norm
from jid.runtime.backend import host_or_jit
from jid.runtime.devices import one_blas_thread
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
    # The terms that come late in an order are taken to be the dependent ones.
    choices = (order[::-1][_pivots(null[order[::-1]])] for order in orders)
    distinct = {frozenset(choice.tolist()): choice for choice in choices}
    with one_blas_thread():
        candidates = [row for choice in distinct.values() for row in _circuits(found, choice)]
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


def _circuits(found: Spectrum, dependent: np.ndarray) -> np.ndarray:
    """A row for each of the `dependent` terms, which writes it in as few others as will do."""
    signal, error = np.asarray(found.signal), np.asarray(found.error)
    places = np.eye(len(signal))
    basis = np.setdiff1d(np.arange(len(signal)), dependent)
    inverse = np.linalg.pinv(signal[:, basis], rtol=0.0)
    weights = (inverse @ signal[:, dependent]).T
    wholes = places[dependent] - weights @ places[basis]
    floors = np.minimum(2 * norm(wholes @ signal.T, axis=1), VISIBLE)

    # Each term is fitted by none of the others, by the one that matters most, by two, and so on.
    ranked = basis[np.argsort(-abs(weights) / norm(inverse, axis=1))][:, :_LONGEST_SPARSE]
    columns = signal.T[np.c_[ranked, dependent]].mT
    upper = np.asarray(np.linalg.qr(columns, mode="r"))[:, : ranked.shape[1]]
    shares = np.triu(np.broadcast_to(upper[..., -1:], upper.shape), 1)
    shorts = places[dependent, None] - np.linalg.solve(upper[..., :-1], shares).mT @ places[ranked]
    allowed = np.maximum(CLEAR * norm(shorts @ error.T, axis=2), floors[:, None])
    hold = norm(shorts @ signal.T, axis=2) <= allowed
    shortest = shorts[np.arange(len(dependent)), hold.argmax(axis=1)]
    return np.where(hold.any(axis=1, keepdims=True), shortest, wholes)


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
