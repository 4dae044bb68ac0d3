"""The `Uncertainty` of a system assembled from samples."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jid.formula.expression import Functions, Name, evaluate, leaves, may_have_kinks
from jid.formula.formula import Formula
from jid.runtime.arrays import EPS, rms
from jid.samples.grid.fields import DERIVATIVE_WIDTH, Fields
from jid.samples.grid.grid import Grid
from jid.samples.grid.integration import REFERENCE, AxisIntegral, integrate
from jid.samples.grid.integrator_signs import IntegratorSigns, drift, trends
from jid.samples.grid.roughness import KINK_ORDER, QUADRATURE_MARGIN, Roughness, roughness
from jid.samples.quadrature import Ruler, differentiate
from jid.samples.sines import Sines
from jid.solver.jacobian import probe_points, slopes, term_jacobian
from jid.solver.system import DRAWS, Uncertainty

_BATCH_ENTRIES = 1 << 22


@dataclass
class ErrorModel:
    """Pushes each source of error through the same weak form that made `columns`."""

    grid: Grid
    formula: Formula
    functions: Functions
    integrals: Sequence[AxisIntegral]
    columns: Float[Array, "rows columns"]
    wavenumbers: Float[Array, " axes"]

    def __post_init__(self) -> None:
        self.tests: list[Sines] = [integral.tests for integral in self.integrals]
        self.values = {name: v.astype(jnp.float64) for name, v in self.grid.variables.items()}
        self.fields = Fields(self.grid.axes, self.values, self.functions)
        self.integrands = [self.fields(piece.integrand) for piece in self.formula.pieces]
        self.orders = [piece.orders for piece in self.formula.pieces]
        self.volume = jnp.stack([tests.length for tests in self.tests]).prod()

    def uncertainty(self, stated: Mapping[str, Array]) -> Uncertainty:
        # Variables share their stencils. The entry of zeros serves a formula with none.
        measured = {name: v for name, v in self.grid.variables.items() if v.ndim}
        zeros = jnp.zeros(self.grid.shape)
        errors = jax.vmap(roughness, (0, None, 0, 0))(
            jnp.stack([self.values[name] for name in measured] or [zeros]),
            tuple(map(Ruler, self.grid.coordinates)),
            jnp.array([float(jnp.finfo(v.dtype).eps) for v in measured.values()] or [EPS]),
            jnp.stack([zeros + stated.get(name, 0.0) for name in measured] or [zeros]),
        )
        draws, curvature = self._noise(dict(zip(measured, errors.noise, strict=False)))
        worst = jax.tree.map(jnp.max, errors)
        level, bias = worst.level + EPS, worst.bias
        weights, drifted = self._weights(), None
        if len(self.tests) == 1:
            drifted, bias = self._integrator_signs(weights, worst._replace(level=level))
        return Uncertainty(
            weights=weights,
            bound=self._rounding() + jnp.abs(curvature),
            draws=draws,
            jacobian=self._jacobian(),
            level=level,
            bias=bias * np.any(self.orders),
            allowance=worst.allowance + EPS,
            deviation=self._quadrature(),
            drift=drifted,
        )

    def _integrator_signs(self, weights: Array, worst: Roughness) -> tuple[Array, Array]:
        (integral,) = self.integrals
        signs = IntegratorSigns(
            lambda fields, order: integral(jnp.stack(fields), order).T,
            lambda field: differentiate(field, integral.position, 0, DERIVATIVE_WIDTH),
            self.columns,
            len(self.formula.terms),
            weights,
        )
        moving = [f for f, (order,) in zip(self.integrands, self.orders, strict=True) if order]
        tested = signs.tested(trends(integral.position / integral.tests.length), 0)
        G = self.columns[:, : signs.terms]
        return (
            drift(G, tested, weights, self.wavenumbers[0], worst.level),
            signs.bias(moving, integral.tests.rates.max(), worst),
        )

    def _tested(self, integrands: Sequence[Array]) -> Array:
        return self.formula.mix(integrate(integrands, self.orders, self.integrals))

    def _weights(self) -> Float[Array, " rows"]:
        """Noise in a differentiated column grows with the wavenumber, once past the signal's."""
        corners = jnp.maximum(self.wavenumbers, len(self.formula.terms))
        return _outer(
            [
                (1 + (tests.wavenumbers / corner) ** 2) ** (-tests.order / 2)
                for tests, corner in zip(self.tests, corners, strict=True)
            ]
        )

    def _rounding(self) -> Array:
        growth = [
            _outer([t.rounding / EPS * t.rates**o for t, o in zip(self.tests, order, strict=True)])
            for order in self.orders
        ]
        sizes = jnp.stack([jnp.abs(integrand).mean() for integrand in self.integrands])
        return (
            EPS * self.volume * self.formula.mix(jnp.stack(growth, axis=1) * sizes, absolute=True)
        )

    def _quadrature(self) -> Array:
        """The change when integrals and inner derivatives are taken two orders higher."""
        fields = Fields(self.grid.axes, self.values, self.functions, DERIVATIVE_WIDTH + 2)
        integrands = [fields(piece.integrand) for piece in self.formula.pieces]
        pairs = zip(self.grid.coordinates, self.tests, strict=True)
        integrals = [AxisIntegral(axis, tests, REFERENCE) for axis, tests in pairs]
        better = self.formula.mix(integrate(integrands, self.orders, integrals))
        return QUADRATURE_MARGIN * (better - self.columns)

    def _noise(self, noise: Mapping[str, Array]) -> tuple[Array, Array]:
        """Draws of the error that the noise makes, and its mean, by adding that noise again."""
        kinks = [
            sum(
                jnp.abs(Ruler(coordinates).differences(integrand, axis, KINK_ORDER))
                for axis, coordinates in enumerate(self.grid.coordinates)
            )
            if may_have_kinks(piece.integrand)
            else 0.0
            for piece, integrand in zip(self.formula.pieces, self.integrands, strict=True)
        ]

        bits = jax.random.bits(jax.random.key(0), (len(noise) + 1, *self.grid.shape), jnp.uint32)

        def change(variant: tuple[Array, Array]) -> Array:
            bit, sign = variant
            *flips, kink_flip = jnp.where(bits >> bit & 1, sign, -sign)
            moved = {
                name: self.values[name] + flip * size
                for (name, size), flip in zip(noise.items(), flips, strict=True)
            }
            fields = Fields(self.grid.axes, self.values | moved, self.functions)
            changes = [
                # Noise may step outside a function's domain. A jump lies anywhere between samples.
                _finite(fields(piece.integrand) - integrand) + kink_flip * kink
                for piece, integrand, kink in zip(
                    self.formula.pieces, self.integrands, kinks, strict=True
                )
            ]
            return self._tested(changes)

        # The first draw is repeated with the other sign: their mean is the second-order bias.
        places = np.r_[0, :DRAWS].astype(np.uint32)
        signs = np.r_[-1.0, np.ones(DRAWS)]
        fits = (DRAWS + 1) * math.prod(self.grid.shape) * len(kinks) <= _BATCH_ENTRIES
        dense = all(integral.matrices is not None for integral in self.integrals)
        batch = None if dense or not fits else len(signs)
        changes = jax.lax.map(change, (places, signs), batch_size=batch)
        return changes[1:], (changes[0] + changes[1]) / 2

    def _jacobian(self) -> Array:
        integrands = [piece.integrand for piece in self.formula.pieces]
        used = [leaf for integrand in integrands for leaf in leaves(integrand)]
        axes = list(map(Name, self.grid.axis_names))
        inputs = list(dict.fromkeys([*axes, *map(Name, self.values), *used]))
        values = jnp.stack([self.fields(leaf).ravel() for leaf in inputs], axis=1)
        spreads = jax.vmap(rms, 1)(values - values.mean(axis=0))
        chosen = probe_points(len(values))

        def at(place: Array, point: Array) -> Array:
            leaf = dict(zip(inputs, [*place, *point], strict=True)).__getitem__
            return jnp.stack([evaluate(part, leaf, self.functions) for part in integrands])

        rates = self.wavenumbers * jnp.pi / jnp.stack([tests.length for tests in self.tests])
        places, points = jnp.split(values[chosen], [len(axes)], axis=1)
        changes = slopes(at, places, points, spreads[len(axes) :])
        return term_jacobian(self.formula, changes, rates, self.volume)


def _finite(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, 0.0)


def _outer(factors: Sequence[Array]) -> Float[Array, " rows"]:
    return functools.reduce(jnp.kron, factors)
