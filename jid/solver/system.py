"""`LinearSystem`, the one thing that front ends make and the solver reads."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jid.formula.formula import Formula
from jid.runtime.arrays import EPS, is_traced, nonnegative, norm, real_array, require_finite

# How many samples of its random error a system carries.
DRAWS = 16
# A JAX array, or NumPy's if a front end worked on the host.
Held = Any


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
        deviation: A signed estimate of a systematic error, whose columns may cancel.
        drift: The part of G that a slow drift of the data could have made. Rank may not rest on it.
        target_noise: The standard deviation of independent noise in each entry of b.
    """

    weights: Float[Held, " rows"]
    bound: Float[Held, "rows columns"]
    draws: Float[Held, "draws rows columns"]
    jacobian: Float[Held, "probes terms"]
    level: Float[Held, ""]
    bias: Float[Held, ""]
    allowance: Float[Held, ""]
    deviation: Float[Held, "rows columns"] | None = None
    drift: Float[Held, "rows terms"] | None = None
    target_noise: Float[Held, "rows targets"] | None = None


class Readings(eqx.Module):
    """A front end's measured arrays, and its way from them to a `LinearSystem`."""

    # Whether `columns` and `system` also work under `jit` and `grad`.
    traceable: ClassVar[bool] = True
    # The names that were set, not measured.
    inputs: eqx.AbstractVar[tuple[str, ...]]

    @property
    @abc.abstractmethod
    def values(self) -> dict[str, Array]:
        """Every array that could be noisy, by name."""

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


class LinearSystem(eqx.Module):
    """The equations G c = b: a row per test functional, a column per dictionary term.

    Args:
        G: The tested terms, `(rows, terms)`.
        b: The tested targets, `(rows,)` or `(rows, targets)`. Leave it out for G c = 0.
        terms, targets: Names for reports.
        G_error, b_error: How far each entry may be wrong, broadcast against G and b.
        valid: False marks a failed trial.
        uncertainty: A front end's full error model, in place of `G_error` and `b_error`.
        readings: What a front end measured, for each shot. Without them, b counts as measured.
    """

    G: Float[Array, "rows terms"]
    b: Float[Array, "rows *targets"]
    uncertainty: Uncertainty
    valid: Bool[Array, ""]
    readings: tuple[Readings, ...]
    terms: tuple[str, ...] = eqx.field(static=True)
    targets: tuple[str, ...] = eqx.field(static=True)
    formula: Formula | None = eqx.field(static=True)
    # None: nobody said, so a b that is exactly zero may mean G c = 0.
    homogeneous: bool | None = eqx.field(static=True)

    def __init__(
        self,
        G: Any,
        b: Any = None,
        *,
        terms: Sequence[str] | None = None,
        targets: Sequence[str] | None = None,
        G_error: Any = None,
        b_error: Any = None,
        valid: Any = True,
        uncertainty: Uncertainty | None = None,
        readings: Sequence[Readings] = (),
        formula: Formula | None = None,
    ) -> None:
        self.formula = formula
        self.homogeneous = True if b is None else None if uncertainty is None else False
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
        if uncertainty is None:
            require_finite(G, "G")
            require_finite(b, "b")
        self.G = G.astype(jnp.float64)
        self.b = b.astype(jnp.float64)
        self.terms = _names(terms, G.shape[1], "terms", "D")
        self.targets = _names(targets, b.size // len(b), "targets", "b")
        self.valid = jnp.asarray(valid, dtype=bool)
        self.uncertainty = jax.lax.stop_gradient(uncertainty or _stated(G, b, G_error, b_error))
        self.readings = tuple(readings)

    @classmethod
    def of(
        cls, formula: Formula, columns: Any, uncertainty: Uncertainty, valid: Any
    ) -> "LinearSystem":
        """For front ends: the system whose [G | b] are the tested `columns` of a formula."""
        G, b = columns[:, : len(formula.terms)], columns[:, len(formula.terms) :]
        return cls(
            G,
            None if formula.homogeneous else b,
            terms=formula.terms,
            targets=formula.targets,
            valid=valid,
            uncertainty=uncertainty,
            formula=formula,
        )

    def weighted(self) -> tuple[Float[Array, "rows terms"], Float[Array, "rows targets"]]:
        """G and b with each row multiplied by its weight, as the solver sees them."""
        weights = self.uncertainty.weights[:, None]
        return weights * self.G, weights * self.b.reshape(len(weights), -1)

    def with_target_noise(self, level: Array) -> "LinearSystem":
        """The same, knowing that b also holds independent noise of this standard deviation."""
        level = jnp.broadcast_to(jax.lax.stop_gradient(level), self.b.shape)
        level, before = level.reshape(len(self.b), -1), self.uncertainty.target_noise
        total = level if before is None else jnp.hypot(level, before)
        return eqx.tree_at(
            lambda system: system.uncertainty.target_noise, self, total, is_leaf=lambda x: x is None
        )

    def with_readings(self, readings: Sequence[Readings]) -> "LinearSystem":
        return eqx.tree_at(lambda system: system.readings, self, tuple(readings), is_leaf=_is_tuple)


def require_system(system: Any, caller: str) -> None:
    if not isinstance(system, LinearSystem):
        raise TypeError(f"{caller} needs a jid.LinearSystem, not {type(system).__name__}.")
    if system.G.ndim != 2:
        raise ValueError(f"{caller} got a batch of systems: use jax.vmap, or jid.stack.")


def _is_tuple(node: Any) -> bool:
    return isinstance(node, tuple)


def _names(names: Sequence[str] | None, count: int, what: str, prefix: str) -> tuple[str, ...]:
    if names is None:
        return tuple(f"{prefix}{index + 1}" for index in range(count))
    if isinstance(names, str) or len(names) != count:
        raise ValueError(f"{what} must be a list of {count} names, one for each column.")
    return tuple(names)


def _stated(G: Array, b: Array, G_error: Any, b_error: Any) -> Uncertainty:
    """The error model of a hand-made system: its rounding, plus what the caller states."""

    def entry_error(array: Array, stated: Any, what: str) -> Array:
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
    """Join several shots into one system: a list of systems, or a batch made by `jax.vmap`."""
    if isinstance(systems, LinearSystem):
        systems = _unbatch(systems)
    if len(systems) == 0 or not all(isinstance(system, LinearSystem) for system in systems):
        raise ValueError("stack needs at least one LinearSystem, and nothing else.")
    first, xp = systems[0], _namespace(systems)
    if len(systems) == 1:
        return first
    for system in systems[1:]:
        if _layout(system) != _layout(first):
            raise ValueError(
                "Stacked systems must share their terms and targets, but "
                f"{first.targets} ~ {first.terms} differs from {system.targets} ~ {system.terms}."
            )
    joined = (
        xp.concatenate([system.G for system in systems]),
        xp.concatenate([system.b for system in systems]),
        xp.stack([system.valid for system in systems]).all(),
        _stack_uncertainty(systems),
    )
    whole = eqx.tree_at(
        lambda s: (s.G, s.b, s.valid, s.uncertainty), first, jax.tree.map(jnp.asarray, joined)
    )
    measured = all(system.readings for system in systems)
    return whole.with_readings([shot for s in systems for shot in s.readings] if measured else [])


def _layout(system: LinearSystem) -> tuple[Any, ...]:
    return system.terms, system.targets, system.b.shape[1:], bool(system.homogeneous)


def _unbatch(batch: LinearSystem) -> list[LinearSystem]:
    if batch.G.ndim == 2:
        return [batch]
    leaves, structure = jax.tree.flatten(batch)
    return [jax.tree.unflatten(structure, shot) for shot in zip(*leaves, strict=True)]


def _stack_uncertainty(systems: Sequence[LinearSystem]) -> Uncertainty:
    parts, xp = [system.uncertainty for system in systems], _namespace(systems)
    count = max(len(part.draws) for part in parts)
    # Shots draw their errors from the same random numbers; fresh signs make them independent.
    signs = np.random.default_rng(0).choice([-1.0, 1.0], size=(len(parts), count, 1, 1))
    draws = [
        sign * xp.resize(part.draws, (count, *part.bound.shape))
        for sign, part in zip(signs, parts, strict=True)
    ]
    return Uncertainty(
        weights=xp.concatenate([part.weights for part in parts]),
        bound=xp.concatenate([part.bound for part in parts]),
        draws=xp.concatenate(draws, axis=1),
        jacobian=xp.concatenate([part.jacobian for part in parts]),
        level=xp.stack([part.level for part in parts]).max(),
        bias=xp.stack([part.bias for part in parts]).max(),
        allowance=xp.stack([part.allowance for part in parts]).max(),
        deviation=_join([part.deviation for part in parts], [part.bound for part in parts]),
        drift=_join([part.drift for part in parts], [system.G for system in systems]),
        target_noise=_join(
            [part.target_noise for part in parts], [s.b.reshape(len(s.b), -1) for s in systems]
        ),
    )


def _join(optional: Sequence[Array | None], shapes: Sequence[Array]) -> Array | None:
    if all(part is None for part in optional):
        return None
    pairs, xp = zip(optional, shapes, strict=True), _namespace((optional, shapes))
    return xp.concatenate([xp.zeros_like(like) if part is None else part for part, like in pairs])


def _namespace(tree: Any) -> Any:
    """Joining known arrays in JAX would compile for every new combination of shapes."""
    return jnp if is_traced(tree) else np
