"""`LinearSystem`, the one thing that front ends make and the solver reads."""

import abc
from collections.abc import Mapping, Sequence
from types import ModuleType

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from jid.formula.formula import Blocks, Formula
from jid.runtime.arrays import (
    EPS,
    NumArray,
    changed,
    hashed,
    is_traced,
    namespace,
    nonnegative,
    norm,
    real_array,
    require_finite,
    signs,
)
from jid.runtime.backend import on_device, on_host, stop_gradient
from jid.runtime.serialisation import Picklable

# An array, a number, or nested lists of numbers.
Entries = ArrayLike | Sequence[object]
_DRAWN = "draws", "accumulated", "biases"
# The parts of an `Uncertainty` that have an entry for each column of [G | b].
_BY_COLUMN = "bound", *_DRAWN, "deviation", "stray", "slow", "lags", "alternatives"


class Uncertainty(eqx.Module):
    """How far the entries of [G | b] may be wrong. Columns are the terms, then the targets.

    Attributes:
        weights: The solver multiplies each row by its weight; zero leaves a row out.
        bound: The size of errors whose sign is unknown, such as rounding and quadrature.
        draws: Independent samples of the random error. There may be none.
        jacobian: A matrix D such that, if the data are smoothly wrong by a relative amount η,
            the weighted [G | b] v moves by about η ‖D v‖.
        level: The η that is known before any fit.
        bias: The relative error in the rates that the dictionary may absorb with no residual.
        allowance: The largest relative residual that such unseen error may explain.
        evident: For measured samples, the part of that for which they show a cause.
        disturbance: For those, the multiple of the noise's residual that a disturbance may leave.
        deviation: A signed estimate of a systematic error, whose columns may cancel.
        stray: In the targets' columns, a residual that is too slow to be the noise's.
        drift: The part of G that a slow drift of the data could have made. Rank may not rest on it.
        target_noise: The standard deviation of independent noise in each entry of b.
        colour: Correlated noise may do up to this many times the harm of the white `draws`.
        accumulated: Further draws, of noise that accumulates. They excuse no residual.
        biases: Draws of a bias in the fit, which leaves no residual at all.
        slow: The change under each shape of a sensor's drift, at about the noise's size.
        lags: The change when each channel is read later, by as much as it may be late.
        alternatives: The changes to other readings of the samples, which no residual can refute,
            and to a law with a further term that the residual points to.
        stepping: For measured samples, the relative error of fixed steps, which they cannot show.
        equations, shots: How many rows and systems these stand for, if they were compressed.
    """

    weights: Float[NumArray, " rows"]
    bound: Float[NumArray, "rows columns"]
    draws: Float[NumArray, "draws rows columns"]
    jacobian: Float[NumArray, "probes terms"]
    level: Float[NumArray, ""]
    bias: Float[NumArray, ""]
    allowance: Float[NumArray, ""]
    evident: Float[NumArray, ""] | None = None
    disturbance: Float[NumArray, ""] | None = None
    deviation: Float[NumArray, "rows columns"] | None = None
    stray: Float[NumArray, "rows columns"] | None = None
    drift: Float[NumArray, "rows terms"] | None = None
    target_noise: Float[NumArray, "rows targets"] | None = None
    colour: Float[NumArray, ""] | None = None
    accumulated: Float[NumArray, "draws rows columns"] | None = None
    biases: Float[NumArray, "draws rows columns"] | None = None
    slow: Float[NumArray, "shapes rows columns"] | None = None
    lags: Float[NumArray, "channels rows columns"] | None = None
    alternatives: Float[NumArray, "readings rows columns"] | None = None
    stepping: Float[NumArray, ""] | None = None
    equations: Float[NumArray, ""] | None = None
    shots: Float[NumArray, ""] | None = None

    @property
    def counted(self) -> Float[NumArray, ""]:
        return (self.weights > 0).sum(dtype=float) if self.equations is None else self.equations


class Readings(eqx.Module):
    """A front end's measured arrays, and its way from them to a `LinearSystem`."""

    # The names that were set, not measured.
    inputs: eqx.AbstractVar[tuple[str, ...]]

    @property
    @abc.abstractmethod
    def values(self) -> dict[str, Array]:
        """Every array that could be noisy, by name."""

    @property
    def same_rows(self) -> bool:
        """Whether `columns` is sure to give the rows of the system that holds these readings."""
        return True

    @property
    def sensors(self) -> tuple[str, ...]:
        """The names that a single noise level applies to."""
        return tuple(name for name in self.values if name not in self.inputs)

    @property
    @abc.abstractmethod
    def noise(self) -> Mapping[str, Array]:
        """The standard deviations that the user stated, by name."""

    @abc.abstractmethod
    def columns(self, values: Mapping[str, Array]) -> Float[Array, "rows columns"]:
        """[G | b], had these values been measured."""

    @abc.abstractmethod
    def system(self, values: Mapping[str, Array], noise: Mapping[str, Array]) -> "LinearSystem":
        """The same with its error model, for values with this stated noise."""


class LinearSystem(Picklable):
    """The equations G c = b: a row per test functional, a column per dictionary term.

    Args:
        G: The tested terms, `(rows, terms)`.
        b: The tested targets, `(rows,)` or `(rows, targets)`. Leave it out for G c = 0.
        terms, targets: Names for reports.
        G_error, b_error: How far each entry may be wrong, broadcast against G and b.
        valid: False marks a failed trial.

    Example:
        >>> G = np.vander(np.linspace(0.0, 1.0, 20), 2)
        >>> system = jid.LinearSystem(G, G @ [3.0, 1.0], terms=["x", "1"], b_error=1e-3)
        >>> bool((jid.recover(system).certificate.error_bounds < 0.01).all())
        True
    """

    G: Float[Array, "rows terms"]
    b: Float[Array, "rows *targets"]
    uncertainty: Uncertainty
    valid: Bool[Array, ""]
    # What a front end measured, for each shot. Without them, b counts as measured.
    readings: tuple[Readings, ...]
    terms: tuple[str, ...] = eqx.field(static=True)
    targets: tuple[str, ...] = eqx.field(static=True)
    formula: Formula | None = eqx.field(static=True)
    # None: nobody said, so a b that is exactly zero may mean G c = 0.
    homogeneous: bool | None = eqx.field(static=True)

    def __init__(
        self,
        G: Entries,
        b: Entries | None = None,
        *,
        terms: Sequence[str] | None = None,
        targets: Sequence[str] | None = None,
        G_error: Entries | None = None,
        b_error: Entries | None = None,
        valid: ArrayLike = True,
    ) -> None:
        self.formula, self.readings = None, ()
        self.homogeneous = True if b is None else None
        G = real_array(G, "G")
        if G.ndim != 2 or G.size == 0:
            raise ValueError(
                f"G must have the shape (rows, terms), not {G.shape}; use jax.vmap for a batch."
            )
        b = real_array(np.zeros(len(G)) if b is None else b, "b")
        if b.ndim not in (1, 2) or len(b) != len(G) or b.size == 0:
            raise ValueError(
                f"b must have the shape ({len(G)},) or ({len(G)}, targets) to match G, "
                f"not {b.shape}."
            )
        require_finite(G, "G")
        require_finite(b, "b")
        self.G = G.astype(jnp.float64)
        self.b = b.astype(jnp.float64)
        self.terms = _names(terms, G.shape[1], "terms", "D")
        self.targets = _names(targets, b.size // len(b), "targets", "b")
        self.valid = jnp.asarray(valid, dtype=bool)
        self.uncertainty = stop_gradient(_stated(G, b, G_error, b_error))

    @classmethod
    def of(
        cls, formula: Formula, columns: NumArray, uncertainty: Uncertainty, valid: ArrayLike
    ) -> "LinearSystem":
        """Returns a front end's system: the tested `columns` of a `formula`, with their
        `uncertainty`, and whether they are `valid`."""
        count, blank = len(formula.terms), object.__new__(cls)
        return changed(
            blank,
            G=columns[:, :count],
            b=columns[:, count] if formula.homogeneous else columns[:, count:],
            uncertainty=stop_gradient(uncertainty),
            valid=namespace(columns).asarray(valid, dtype=bool),
            readings=(),
            terms=formula.terms,
            targets=formula.targets,
            formula=formula,
            homogeneous=formula.homogeneous,
        )

    @property
    def blocks(self) -> Blocks:
        """The terms and targets of each formula, if there were several."""
        return self.formula.blocks if self.formula else ()

    @property
    def full_rank(self) -> int:
        """The rank that identifies the system."""
        return sum(len(terms) for terms, _ in self.blocks) or len(self.terms) - bool(
            self.homogeneous
        )

    def parts(self) -> list["LinearSystem"]:
        """Returns a system for each formula."""
        if not self.formula or not self.blocks:
            return [self]
        errors, found = self.uncertainty, []
        for terms, targets in ([np.array(indices) for indices in block] for block in self.blocks):
            both = np.r_[terms, len(self.terms) + targets]
            places = dict.fromkeys(_BY_COLUMN, both)
            places |= {"jacobian": terms, "drift": terms, "target_noise": targets}
            arrays = {name: getattr(errors, name) for name in places}
            picked = {n: array[..., places[n]] for n, array in arrays.items() if array is not None}
            columns = namespace(self.G).column_stack([self.G[:, terms], self.b[:, targets]])
            formula = self.formula.part(terms.tolist(), targets.tolist())
            found.append(self.of(formula, columns, changed(errors, **picked), self.valid))
        return found

    def with_columns(self, columns: NumArray, uncertainty: Uncertainty) -> "LinearSystem":
        """Returns the same terms and targets with other `columns` [G | b] and `uncertainty`."""
        G, b = columns[:, : len(self.terms)], columns[:, len(self.terms) :]
        return changed(self, G=G, b=b.reshape(-1, *self.b.shape[1:]), uncertainty=uncertainty)

    def weighted(self) -> tuple[Float[Array, "rows terms"], Float[Array, "rows targets"]]:
        """Returns G and b with each row multiplied by its weight, as the solver sees them."""
        weights = self.uncertainty.weights[:, None]
        return self.G * weights, self.b.reshape(len(weights), -1) * weights

    def with_target_noise(self, level: Array) -> "LinearSystem":
        """Returns the same, knowing that b also holds independent noise of this `level`."""
        level = jnp.broadcast_to(stop_gradient(level), self.b.shape)
        level, before = level.reshape(len(self.b), -1), self.uncertainty.target_noise
        total = level if before is None else jnp.hypot(level, before)
        return changed(self, uncertainty=changed(self.uncertainty, target_noise=total))

    def with_readings(self, readings: Sequence[Readings]) -> "LinearSystem":
        """Returns the same with these `readings`."""
        return changed(self, readings=tuple(readings))


def require_system(system: object, caller: str) -> None:
    if not isinstance(system, LinearSystem):
        raise TypeError(f"{caller} needs a jid.LinearSystem, not {type(system).__name__}.")
    if system.G.ndim != 2:
        raise ValueError(f"{caller} got a batch of systems: use jax.vmap, or jid.stack.")


def _names(names: Sequence[str] | None, count: int, what: str, prefix: str) -> tuple[str, ...]:
    if names is None:
        return tuple(f"{prefix}{index + 1}" for index in range(count))
    if isinstance(names, str) or len(names) != count:
        raise ValueError(f"{what} must be a list of {count} names, one for each column.")
    return tuple(names)


def _stated(G: Array, b: Array, G_error: object, b_error: object) -> Uncertainty:
    """The error model of a hand-made system: its rounding, plus what the caller states."""

    def entry_error(array: Array, stated: object, what: str) -> Array:
        rounding = float(jnp.finfo(array.dtype).eps) * jnp.abs(array.astype(jnp.float64))
        error = nonnegative(0.0 if stated is None else stated, what)
        try:
            return rounding + jnp.broadcast_to(error, array.shape)
        except ValueError:
            raise ValueError(f"{what} of shape {error.shape} does not fit {array.shape}.") from None

    bounds = [entry_error(G, G_error, "G_error"), entry_error(b, b_error, "b_error")]
    unstated = G_error is None and b_error is None
    return Uncertainty(
        weights=jnp.ones(len(G)),
        bound=jnp.column_stack(bounds),
        draws=jnp.zeros((0, len(G), G.shape[1] + b.size // len(b))),
        jacobian=jnp.diag(norm(G.astype(jnp.float64))) if unstated else jnp.zeros((0, G.shape[1])),
        level=jnp.zeros(()),
        bias=jnp.zeros(()),
        allowance=jnp.asarray(np.sqrt(EPS) if unstated else 0.0),
    )


def stack(systems: Sequence[LinearSystem] | LinearSystem) -> LinearSystem:
    """Join several shots into one system, whose rows are all of theirs.

    Args:
        systems: A list of systems with the same terms and targets, or a batch made by `jax.vmap`.

    Returns:
        One `LinearSystem`. It is invalid if any shot is.
    """
    if isinstance(systems, LinearSystem):
        systems = _unbatch(systems)
    if len(systems) == 0 or not all(isinstance(system, LinearSystem) for system in systems):
        raise ValueError("stack needs at least one LinearSystem, and nothing else.")
    first = systems[0]
    for system in systems[1:]:
        if _layout(system) != _layout(first):
            raise ValueError(
                "Stacked systems must share their terms and targets, but "
                f"{first.targets} ~ {first.terms} differs from {system.targets} ~ {system.terms}."
            )
    bare = [system.with_readings(()) for system in systems]
    whole = on_device(joined(bare if is_traced(bare) else on_host(bare)))
    measured = all(system.readings for system in systems)
    return whole.with_readings([shot for s in systems for shot in s.readings] if measured else [])


def joined(systems: Sequence[LinearSystem]) -> LinearSystem:
    """`stack`, without its checks and the readings, in the arrays that the systems came in."""
    if len(systems) == 1:
        return systems[0]
    xp = namespace(*jax.tree.leaves(systems))
    return changed(
        systems[0],
        G=xp.concatenate([system.G for system in systems]),
        b=xp.concatenate([system.b for system in systems]),
        valid=xp.stack([system.valid for system in systems]).all(),
        uncertainty=_joined_uncertainty(systems, xp),
    )


def _layout(system: LinearSystem) -> tuple[object, ...]:
    return system.terms, system.targets, system.blocks, system.b.shape[1:], bool(system.homogeneous)


def _unbatch(batch: LinearSystem) -> list[LinearSystem]:
    if batch.G.ndim == 2:
        return [batch]
    leaves, structure = jax.tree.flatten(batch)
    return [jax.tree.unflatten(structure, shot) for shot in zip(*leaves, strict=True)]


def _joined_uncertainty(systems: Sequence[LinearSystem], xp: ModuleType) -> Uncertainty:
    parts = [system.uncertainty for system in systems]
    ends = xp.stack([xp.asarray(1.0 if p.shots is None else p.shots) for p in parts]).cumsum()

    def gathered(name: str) -> NumArray | None:
        arrays = [getattr(part, name) for part in parts]
        present = [array for array in arrays if array is not None]
        if not present or not present[0].ndim:
            return xp.stack(present).max() if present else None
        if name in ("weights", "jacobian"):
            return xp.concatenate(arrays)
        # What a part lacks is zero, and one with few draws repeats them.
        *count, _, width = max(array.shape for array in present)
        if name in _DRAWN:
            count = [max(len(part.draws) for part in parts)]
        arrays = [
            xp.resize(np.zeros(0) if array is None else array, (*count, len(part.weights), width))
            for array, part in zip(arrays, parts, strict=True)
        ]
        if name in ("draws", "accumulated"):
            # Shots draw from the same random numbers; fresh signs make them independent.
            flips = signs(hashed(hashed(ends)[:, None] + np.arange(*count, dtype=np.uint32)))
            arrays = [
                flip[:, None, None] * array for flip, array in zip(flips, arrays, strict=True)
            ]
        return xp.concatenate(arrays, axis=-2)

    fields = {name: gathered(name) for name in vars(parts[0])}
    counts = {"equations": sum(part.counted for part in parts), "shots": ends[-1]}
    return changed(parts[0], **fields | {n: c for n, c in counts.items() if fields[n] is not None})
