"""One formula on one mesh: the tested columns and their error model."""

from collections.abc import Mapping

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Float

from jid.fem.layout import Layout
from jid.fem.terms import Part
from jid.formula.expression import UserFunctions
from jid.formula.formula import Formula
from jid.runtime.arrays import EPS, NumArray, norm, ratio
from jid.runtime.compiling import fast_compile_jit
from jid.runtime.linalg import triangle
from jid.samples.draws import Responses, Source, responses
from jid.solver.margins import DRAWS, HIDDEN, MIMICRY, ROUNDINGS, SOLVER_TOLERANCE
from jid.solver.system import LinearSystem, Readings, Uncertainty


class Galerkin(Readings):
    """The columns of `formula` against the free basis functions of the field `test`."""

    layout: Layout
    variables: dict[str, Array]
    functions: UserFunctions
    stated: dict[str, Array]
    tolerance: Float[Array, ""] | None
    formula: Formula = eqx.field(static=True)
    terms: tuple[tuple[Part, ...], ...] = eqx.field(static=True)
    test: str = eqx.field(static=True)
    inputs: tuple[str, ...] = eqx.field(static=True)

    @property
    def values(self) -> dict[str, Array]:
        return {name: values for name, values in self.variables.items() if values.ndim}

    @property
    def noise(self) -> dict[str, Array]:
        return self.stated

    def columns(self, values: Mapping[str, Array]) -> Float[Array, "rows columns"]:
        layout, functions = self.layout, self.functions.by_name
        local, space = layout.local({**self.variables, **values}), layout.fields[self.test]
        elements = (layout.on_elements(term, local, functions, self.test) for term in self.terms)
        return jnp.stack([space.summed(each) for each in elements]).T

    def system(self, values: Mapping[str, Array], noise: Mapping[str, Array]) -> LinearSystem:
        changed = {**self.variables, **values}, {**self.stated, **noise}
        form = eqx.tree_at(lambda form: (form.variables, form.stated), self, changed)
        return _assemble(form).with_readings([form])


@fast_compile_jit
def _assemble(form: Galerkin) -> LinearSystem:
    columns = form.columns({})
    form, fixed = stop_gradient((form, columns))
    draws, curvature = _noise(form, fixed)
    tolerance = jnp.asarray(SOLVER_TOLERANCE) if form.tolerance is None else form.tolerance
    uncertainty = Uncertainty(
        weights=jnp.ones(len(fixed)),
        bound=_rounding(form) + jnp.abs(curvature) + _unconverged(form, fixed),
        draws=draws,
        jacobian=jnp.diag(norm(fixed[:, : len(form.formula.terms)])),
        level=tolerance if form.formula.homogeneous else jnp.zeros(()),
        bias=jnp.zeros(()),
        allowance=tolerance,
    )
    return LinearSystem.of(form.formula, columns, uncertainty, jnp.asarray(True))


def _unconverged(form: Galerkin, columns: Array) -> Float[Array, "rows columns"]:
    """A solver's residual, as an error in the targets. Being smooth, it mostly hides."""
    terms, share = len(form.formula.terms), form.tolerance
    if share is None:
        seen = ratio(norm(triangle(columns)[terms:]), norm(columns))
        # The solver itself counts HIDDEN times the residual.
        share = jnp.minimum((MIMICRY - HIDDEN) * seen, SOLVER_TOLERANCE)
    return share * jnp.abs(columns) * (np.arange(columns.shape[1]) >= terms)


def _rounding(form: Galerkin) -> Float[Array, "rows columns"]:
    """That of nodal values, which a slope magnifies by 1/h, and that of summands that cancel."""
    layout, functions = form.layout, form.functions.by_name
    space, random = layout.fields[form.test], np.random.default_rng(0)
    errors = {
        name: float(jnp.finfo(v.dtype).eps) * random.normal(size=v.shape) * v if v.ndim else 0 * v
        for name, v in form.variables.items()
    }
    local, changes = layout.local(form.variables), layout.local(errors)
    reaches = {
        axis: jnp.sum(jnp.abs(space.shape(axis)) * layout.cells.weights, axis=1)
        for axis in {part.axis for term in form.terms for part in term}
    }
    rows = {axis: space.summed(reach) for axis, reach in reaches.items()}

    def bound(part: Part) -> Array:
        # One point of each element is enough for a size.
        value, change = jax.jvp(
            lambda at: layout.integrand(part.integrand, at, functions)[0], (local,), (changes,)
        )
        size = EPS * jnp.abs(value) + jnp.where(jnp.isfinite(change), jnp.abs(change), 0.0)
        reach = reaches[part.axis][0]
        return abs(part.factor) * norm(size * reach) / norm(reach) * rows[part.axis]

    return ROUNDINGS * jnp.stack([sum(map(bound, term)) for term in form.terms]).T


def _noise(form: Galerkin, columns: Array) -> Responses:
    """Only noise that was stated counts."""
    if not form.stated:
        return Responses(jnp.zeros((0, *columns.shape)), jnp.zeros(()))

    def noisy(noise: Mapping[Source, NumArray]) -> Array:
        return form.columns({name: form.values[name] + noise[name][0] for name in form.stated})

    sizes: dict[Source, Array] = {
        name: jnp.broadcast_to(level, form.values[name].shape)
        for name, level in form.stated.items()
    }
    return responses(noisy, columns, sizes, DRAWS)
