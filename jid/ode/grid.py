"""`Grid`: the steps and the test functions that all trials of a study share."""

import functools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import erf, erfc, roots_legendre

from jid.runtime.arrays import EPS
from jid.runtime.devices import on_cpu
from jid.samples.sines import Sines

# The nodes in a block. A CPU's stays in its cache; a GPU sends the sums through memory for each.
_CPU_NODES, _ACCELERATOR_NODES = 64, 256
# A step errs by a power of its length and the quadrature exponentially little, so nodes are fewer.
STEPS_PER_NODE = 2
# The ramp's width, and its distance from each end, in nodes: both leave only rounding error.
_RAMP = 2.5
_LEAD = 5.8 * _RAMP
# Past this many nodes, the two ramps cost less than the crowding of Gauss's nodes.
_MOST_GAUSS = 96
# The error of n Gauss nodes on a phase θ is about (eθ/8n)²ⁿ. Pieces get nodes that make it this.
_QUADRATURE_ERROR = 1e-13
# A table always has room for this many entries, so that most spans share one shape.
_LEAST_ROOM = 1 << 21

# The times of a field's switches, from the start of the span.
Knots = tuple[float, ...]


class Grid(NamedTuple):
    """The steps and the weighted test functions of the first `blocks` blocks, from time zero.

    If it has `knots`, a step ends at each. A `mirrored` one is the same when read backwards.
    """

    blocks: Int[np.ndarray, ""]
    sweep: Float[np.ndarray, ""]
    starts: Float[np.ndarray, "room nodes steps"]
    lengths: Float[np.ndarray, "room nodes steps"]
    weights: Float[np.ndarray, "room nodes"]
    tested: Float[np.ndarray, "room orders rows nodes"]
    knots: Float[np.ndarray, " padded"] | None
    mirrored: bool


class EvenSteps(NamedTuple):
    """So many steps between two samples. One that holds any of the `knots` is cut there."""

    substeps: Int[np.ndarray, ""]
    knots: Float[np.ndarray, " padded"] | None


def block_steps() -> int:
    return STEPS_PER_NODE * (_CPU_NODES if on_cpu() else _ACCELERATOR_NODES)


def padded(knots: Knots) -> np.ndarray | None:
    """Filled up with infinity to one of a few lengths, since each length compiles."""
    room = 16 ** math.ceil(math.log(len(knots) + 2, 16) + 0.5)
    return np.r_[knots, np.full(room - len(knots), np.inf)] if knots else None


@functools.lru_cache(16)
def grid_of(
    length: float,
    rows: int,
    order: int,
    blocks: int,
    steps: int,
    sweep: float,
    knots: Knots = (),
    long: bool = False,
) -> Grid:
    """With so many `steps` in each block. A `long` step reaches from one node to the next.

    The other step then has no length, unless a knot lies between the two nodes.
    """
    nodes = steps // STEPS_PER_NODE
    if knots:
        times, weights = _in_pieces(np.r_[0.0, knots, length], blocks * nodes)
    else:
        places = np.arange(blocks * steps + 1) / STEPS_PER_NODE
        times, slopes = (length * part for part in graded(places, blocks * nodes - 1))
        weights = slopes[:-1:STEPS_PER_NODE]
    if long:
        times[1::2] = np.where(np.isin(times[1::2], knots), times[1::2], times[2::2])
    at_nodes = times[:-1:STEPS_PER_NODE]
    mirrored = bool(abs(at_nodes + at_nodes[::-1] - length).max() <= 8 * EPS * length)
    starts, lengths = (part.reshape(blocks, nodes, -1) for part in (times[:-1], np.diff(times)))
    weights = weights.reshape(blocks, nodes)
    tests, shape = Sines(length, np.asarray(sweep), rows, order), (order + 1, rows, nodes)
    room = 4 ** math.ceil(math.log(max(blocks, _LEAST_ROOM // 4 / math.prod(shape)), 4) - 1e-9)
    tested = np.zeros((room, *shape))
    for block in range(blocks):
        tested[block] = np.array(tests.tested(starts[block, :, 0])) * weights[block]
    starts, lengths, weights = (
        np.resize(part, (room, *part.shape[1:])) for part in (starts, lengths, weights)
    )
    tables = starts, lengths, weights, tested, padded(knots)
    return Grid(np.asarray(blocks), np.asarray(sweep), *tables, mirrored or not knots)


def graded(places: np.ndarray, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """The fraction of the span at each place from 0 to `nodes`, and its slope.

    The places crowd smoothly towards both ends, which makes the trapezoid rule converge
    exponentially with no end corrections.
    """

    def ramp(distance: np.ndarray) -> np.ndarray:
        """∫ (1 + erf(s/_RAMP))/2 up to `distance`."""
        x = distance / _RAMP
        return _RAMP / 2 * (x * erfc(-x) + np.exp(-(x**2)) / np.sqrt(np.pi))

    total = nodes - 2 * _LEAD
    rise, fall = places - _LEAD, places - (nodes - _LEAD)
    return (ramp(rise) - ramp(fall)) / total, (erf(rise / _RAMP) - erf(fall / _RAMP)) / (2 * total)


def _in_pieces(edges: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The times of the steps and the weights of `count` nodes, with a rule for each piece."""
    lengths = np.diff(edges)
    counts = _shared_out(np.round(lengths / edges[-1], 9), count - 2)
    counts[len(counts) // 2] += counts.sum() % 2
    rules = [_rule(nodes) for nodes in counts]
    pieces = np.repeat(np.arange(len(counts)), counts)
    fractions, weights = (np.concatenate(part) for part in zip(*rules, strict=True))
    # Nodes of no weight wait at both ends.
    spare = (count - len(pieces)) // 2
    nodes = np.pad(
        edges[pieces] + lengths[pieces] * fractions,
        (spare, spare + 1),
        constant_values=edges[[0, -1]],
    )
    weights, pieces = (
        np.pad(lengths[pieces] * weights, spare),
        np.pad(pieces, (spare, spare + 1), "edge"),
    )
    between = np.where(np.diff(pieces), edges[pieces[1:]], (nodes[:-1] + nodes[1:]) / 2)
    return np.r_[np.column_stack([nodes[:-1], between]).ravel(), nodes[-1]], weights


def _shared_out(lengths: np.ndarray, most: int) -> np.ndarray:
    """The nodes of each piece that resolve the fastest rate which so many in all can."""
    nodes = np.arange(1, most + 1)
    phases = 8 * nodes / np.e * _QUADRATURE_ERROR ** (0.5 / nodes)
    low, high = phases[0] / 2, phases[-1]
    for _ in range(30):
        rate = np.sqrt(low * high)
        fits = (np.searchsorted(phases, rate * lengths) + 1).sum() <= most
        low, high = (rate, high) if fits else (low, rate)
    return np.searchsorted(phases, low * lengths) + 1


@functools.lru_cache(256)
def _rule(nodes: int) -> tuple[np.ndarray, np.ndarray]:
    if nodes > _MOST_GAUSS:
        fractions, weights = graded(np.arange(nodes), nodes - 1)
        return fractions.clip(0.0, 1.0), weights
    points, weights = roots_legendre(nodes)
    return (points + 1) / 2, weights / 2
