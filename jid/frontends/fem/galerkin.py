"""One formula on one mesh: the tested columns and their error model."""

from collections.abc import Mapping

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Float

from jid.base.arrays import EPS, norm
from jid.base.compiling import hasty_jit
from jid.base.expression import UserFunctions
from jid.base.formula import Formula
from jid.base.readings import Readings
from jid.base.system import DRAWS, LinearSystem, Uncertainty
from jid.frontends.fem.layout import Layout
from jid.frontends.fem.terms import Part

# The roundings in a value at a quadrature point, and in the sum over a test's elements.
_ROUNDINGS = 4.0


class Galerkin(Readings):
    """The columns of `formula` against the free basis functions of the field `test`."""

    layout: Layout
    variables: dict[str, Array]
    functions: UserFunctions
    stated: dict[str, Array]
    tolerance: Float[Array, ""]
    formula: Formula = eqx.field(static=True)
    terms: tuple[tuple[Part, ...], ...] = eqx.field(static=True)
    test: str = eqx.field(static=True)
    inputs: tuple[str, ...] = eqx.field(static=True)

    @property
    def values(self) -> dict[str, Array]:
        return {name: values for name, values in self.variables.items() if values.ndim}

    @property
    def sensors(self) -> tuple[str, ...]:
        return tuple(name for name in self.values if name not in self.inputs)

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


@hasty_jit
def _assemble(form: Galerkin) -> LinearSystem:
    columns = form.columns({})
    form, fixed = stop_gradient((form, columns))
    draws, curvature = _noise(form, fixed)
    uncertainty = Uncertainty(
        weights=jnp.ones(len(fixed)),
        bound=_summation_rounding(form) + jnp.abs(curvature),
        draws=draws,
        distortion=jnp.diag(norm(fixed[:, : len(form.formula.terms)])),
        # With a target, the residual shows how much of the tolerance was used.
        level=form.tolerance * form.formula.homogeneous,
        bias=jnp.zeros(()),
        allowance=form.tolerance,
        deviation=_storage_rounding(form),
    )
    return form.formula.system(columns, uncertainty, jnp.asarray(True))


def _storage_rounding(form: Galerkin) -> Float[Array, "rows columns"]:
    """The effect of rounding each nodal value, which a derivative magnifies by 1/h."""
    random = np.random.default_rng(0)
    values = {name: v.astype(jnp.float64) for name, v in form.values.items()}
    errors = {
        name: _ROUNDINGS
        * float(jnp.finfo(v.dtype).eps)
        * random.normal(size=v.shape)
        * values[name]
        for name, v in form.values.items()
    }
    return jnp.nan_to_num(jax.jvp(form.columns, (values,), (errors,))[1], posinf=0.0, neginf=0.0)


def _summation_rounding(form: Galerkin) -> Float[Array, "rows columns"]:
    """Summands cancel, as in dx(1), so their own size is what counts."""
    layout, functions = form.layout, form.functions.by_name
    local, space = layout.local(form.variables), layout.fields[form.test]
    weights = layout.cells.weights
    reach = {
        axis: space.summed(jnp.sum(jnp.abs(space.shape(axis)) * weights, axis=1))
        for axis in {part.axis for term in form.terms for part in term}
    }

    def size(part: Part) -> Array:
        # One point of each element is enough for a size.
        values = layout.integrand(part.integrand, local, functions)[0]
        return abs(part.factor) * norm(values) / np.sqrt(len(values)) * reach[part.axis]

    return _ROUNDINGS * EPS * jnp.stack([sum(map(size, term)) for term in form.terms]).T


def _noise(form: Galerkin, columns: Array) -> tuple[Array, Array]:
    """Draws of the error that stated noise makes, and its mean, by adding that noise again."""
    if not form.stated:
        return jnp.zeros((0, *columns.shape)), jnp.zeros(())

    def changes(key: Array) -> tuple[Array, Array]:
        keys = dict(zip(form.stated, jax.random.split(key, len(form.stated)), strict=True))
        steps = {
            name: level * jax.random.rademacher(keys[name], form.values[name].shape)
            for name, level in form.stated.items()
        }

        def moved(sign: Array) -> Array:
            return form.columns({name: form.values[name] + sign * steps[name] for name in steps})

        up, down = jax.lax.map(moved, jnp.array([1.0, -1.0]))
        return up - columns, (up + down) / 2 - columns

    draws, even = jax.lax.map(changes, jax.random.split(jax.random.key(0), DRAWS))
    return draws, even.mean(axis=0)
