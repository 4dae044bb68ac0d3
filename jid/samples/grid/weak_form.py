"""One formula on one grid: the tested columns and their error model."""

import math
from collections.abc import Mapping, Sequence

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Float

from jid.formula.expression import Functions, UserFunctions
from jid.formula.formula import Formula
from jid.runtime.compiling import fast_compile_jit
from jid.samples.grid.errors import ErrorModel
from jid.samples.grid.fields import Fields
from jid.samples.grid.grid import Grid
from jid.samples.grid.integration import AxisIntegral, Rule, integrate
from jid.samples.sines import Sines
from jid.solver.system import LinearSystem, Readings

# Past this many values of test functions, optimised code pays for its compilation.
_SMALL_WORK = 10_000_000


class WeakForm(Readings):
    """Everything that assembly needs. All leaves are arrays, so it can leave `jit` and `vmap`."""

    grid: Grid
    tests: tuple[Sines, ...]
    wavenumbers: Float[Array, " axes"]
    stated: dict[str, Array]
    own: UserFunctions
    formula: Formula = eqx.field(static=True)
    rule: Rule = eqx.field(static=True)
    inputs: tuple[str, ...] = eqx.field(static=True)

    def __init__(
        self,
        grid: Grid,
        formula: Formula,
        functions: Functions,
        tests: Sequence[Sines],
        wavenumbers: Array,
        rule: Rule,
        noise: Mapping[str, Array],
        inputs: Sequence[str] = (),
    ) -> None:
        self.grid, self.formula, self.rule = grid, formula, rule
        self.tests, self.wavenumbers, self.inputs = tuple(tests), wavenumbers, tuple(inputs)
        self.stated = {name: level for name, level in noise.items() if name in self.values}
        self.own = UserFunctions(functions)

    @property
    def values(self) -> dict[str, Array]:
        return {name: values for name, values in self.grid.variables.items() if values.ndim}

    @property
    def noise(self) -> dict[str, Array]:
        return self.stated

    @property
    def functions(self) -> Functions:
        return self.own.by_name

    @property
    def integrals(self) -> list[AxisIntegral]:
        pairs = zip(self.grid.coordinates, self.tests, strict=True)
        return [AxisIntegral(axis, tests, self.rule) for axis, tests in pairs]

    def columns(self, values: Mapping[str, Array]) -> Float[Array, "rows columns"]:
        merged = {n: v.astype(jnp.float64) for n, v in {**self.grid.variables, **values}.items()}
        fields = Fields(self.grid.axes, merged, self.functions)
        integrands = [fields(piece.integrand) for piece in self.formula.pieces]
        orders = [piece.orders for piece in self.formula.pieces]
        return self.formula.mix(integrate(integrands, orders, self.integrals))

    def system(self, values: Mapping[str, Array], noise: Mapping[str, Array]) -> LinearSystem:
        variables = tuple({**self.grid.variables, **values}.values())
        changed = variables, {**self.stated, **noise}
        return eqx.tree_at(lambda form: (form.grid.values, form.stated), self, changed).assemble()

    def assemble(self) -> LinearSystem:
        work = math.prod(self.grid.shape) * max(t.count * 2**t.order for t in self.tests)
        return (_assemble_small if work < _SMALL_WORK else _assemble_large)(self).with_readings(
            [self]
        )


def _assemble(form: WeakForm) -> LinearSystem:
    columns = form.columns({})
    form, fixed = stop_gradient((form, columns))
    grid, formula = form.grid, form.formula
    model = ErrorModel(grid, formula, form.functions, form.integrals, fixed, form.wavenumbers)
    increasing = jnp.stack([jnp.all(jnp.diff(axis) > 0) for axis in grid.coordinates]).all()
    return LinearSystem.of(formula, columns, model.uncertainty(form.noise), increasing)


_assemble_small, _assemble_large = fast_compile_jit(_assemble), fast_compile_jit(_assemble, level=1)
