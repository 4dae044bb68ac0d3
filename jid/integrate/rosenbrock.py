"""A stiff step for a state and its derivative along one direction, with a sparse Jacobian.

The method is Steinebach's Rodas5P (BIT 63, 27, 2023). The pair (y, s) has the Jacobian
[[J, 0], [B, J]], where B is J's own derivative along the direction. So one factorisation serves
both, and s is the exact derivative of the step, however long that is.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jaxtyping import Float, PyTree

from jid.runtime.traces import bind, type_of

# The entries of a matrix that can differ from zero, by row and column.
Entries = dict[tuple[int, int], Array]

ORDER, _GAMMA = 5, 0.21193756319429014
# For each stage, the shares of the earlier ones in its state, and in its right-hand side.
_LAST = (-7.502846399306121, 2.561846144803919, -11.627539656261098, -0.18268767659942256)
_IN_STATE = (
    (),
    (3.0,),
    (2.849394379747939, 0.45842242204463923),
    (-6.954028509809101, 2.489845061869568, -10.358996098473584),
    (2.8029986275628964, 0.5072464736228206, -0.3988312541770524, -0.04721187230404641),
    *((*_LAST, 0.030198172008377946, *[1.0] * count) for count in range(3)),
)
_IN_RIGHT = (
    (),
    (-14.155112264123755,),
    (-17.97296035885952, -2.859693295451294),
    (147.12150275711716, -1.41221402718213, 71.68940251302358),
    (165.43517024871676, -0.4592823456491126, 42.90938336958603, -5.961986721573306),
    (
        24.854864614690072,
        -3.0009227002832186,
        47.4931110020768,
        5.5814197821558125,
        -0.6610691825249471,
    ),
    (
        30.91273214028599,
        -3.1208243349937974,
        77.79954646070892,
        34.28646028294783,
        -19.097331116725623,
        -28.087943162872662,
    ),
    (
        37.80277123390563,
        -3.2571969029072276,
        112.26918849496327,
        66.9347231244047,
        -40.06618937091002,
        -54.66780262877968,
        -9.48861652309627,
    ),
)
# An elimination of more products than this takes too long to write out.
_MOST_PRODUCTS = 4_000


def sparse_jacobian(function: Callable[..., Sequence[Array]], point: Sequence[Array]) -> Entries:
    """Of scalars by scalars. Each column differentiates only the operations that it reaches."""
    closed = jax.make_jaxpr(function)(*point)
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *point], strict=True))
    reaches = {variable: {column} for column, variable in enumerate(jaxpr.invars)}
    reached: list[list[core.JaxprEqn]] = [[] for _ in point]

    def run(equation: core.JaxprEqn, moved: dict[core.Var, Array]) -> None:
        operands = [
            x.val if isinstance(x, core.Literal) else (moved if x in moved else values)[x]
            for x in equation.invars
        ]
        moved.update(zip(equation.outvars, bind(equation, operands), strict=True))

    def columns_of(variable: core.Var | core.Literal) -> set[int]:
        return reaches.get(variable, set()) if isinstance(variable, core.Var) else set()

    for equation in jaxpr.eqns:
        run(equation, values)
        columns = set[int]().union(*map(columns_of, equation.invars))
        reaches |= {x: columns for x in equation.outvars if type_of(x).dtype.kind in "fc"}
        for column in columns:
            reached[column].append(equation)

    def along(column: int, entry: Array) -> Entries:
        moved = {jaxpr.invars[column]: entry}
        for equation in reached[column]:
            run(equation, moved)
        results = ((row, x) for row, x in enumerate(jaxpr.outvars) if isinstance(x, core.Var))
        return {(row, column): moved[x] for row, x in results if column in columns_of(x)}

    found: Entries = {}
    for column, entry in enumerate(point):
        found |= jax.jvp(functools.partial(along, column), (entry,), (jnp.ones_like(entry),))[1]
    return found


def rosenbrock_step(
    slopes: Sequence[Entries],
    velocity: Callable[[Array, Array], Array],
    t: Array,
    length: Array,
    y: Float[Array, "states width"],
) -> tuple[Array, Array]:
    """The next state, and its error. `slopes` holds J and any B, with a last column for time."""
    size = len(y)
    # A root or a power can have no finite slope at zero, where the state then rests.
    slopes = [{at: jnp.where(abs(x) < np.inf, x, 0.0) for at, x in m.items()} for m in slopes]
    drifts = [[matrix.pop((row, size), None) for row in range(size)] for matrix in slopes]
    solve = _solver(slopes[0], 1 / (_GAMMA * length), size)

    def combined(place: int, stages: Array) -> tuple[Array, Array]:
        state, right = (
            sum((share * stages[k] for k, share in enumerate(shares[place])), jnp.zeros_like(y))
            for shares in (_IN_STATE, _IN_RIGHT)
        )
        return y + state, right

    def stage(carry: tuple[Array, Array], row: PyTree) -> tuple[tuple[Array, Array], None]:
        (stages, _), (place, fraction, lapse) = carry, row
        branches = [functools.partial(combined, k) for k in range(len(_IN_STATE))]
        state, right = jax.lax.switch(place, branches, stages)
        right, lapse = velocity(t + fraction * length, state) + right * rate, lapse * length
        solved: list[list[Array]] = []
        for column, drift in enumerate(drifts):
            pairs = zip(list(right[:, column]), drift, strict=True)
            known = [entry if slope is None else entry + lapse * slope for entry, slope in pairs]
            for (i, j), slope in slopes[1].items() if column else ():
                known[i] += slope * solved[0][j]
            solved.append(solve(known))
        change = jnp.stack(list(map(jnp.stack, solved)), axis=1)
        return (jax.lax.dynamic_update_index_in_dim(stages, change, place, 0), state), None

    rate, start = 1 / length, (jnp.zeros((len(_IN_STATE), *y.shape)), y)
    (stages, state), _ = jax.lax.scan(stage, start, (np.arange(len(_IN_STATE)), *_clock()))
    return state + stages[-1], abs(stages[-1])


def _clock() -> tuple[np.ndarray, np.ndarray]:
    """What the stages make of dt(t) = 1, in steps: each one's time, and its change."""
    lapses: list[float] = []
    for shares in _IN_RIGHT:
        lapses.append(_GAMMA * (1 + float(np.dot(shares, lapses))))
    return np.array([np.dot(row, lapses[: len(row)]) for row in _IN_STATE]), np.array(lapses)


def _solver(jacobian: Entries, shift: Array, size: int) -> Callable[[list[Array]], list[Array]]:
    """For the matrix shift − J. It needs no pivots: if one fails, a shorter step raises them."""
    matrix = {at: -slope for at, slope in jacobian.items()}
    matrix |= {(k, k): matrix.get((k, k), 0.0) + shift for k in range(size)}
    order = _elimination(set(matrix), size)
    if sum(len(below) * len(right) for _, below, right in order) > _MOST_PRODUCTS:
        rows = [[matrix.get((i, j), 0.0) for j in range(size)] for i in range(size)]
        inverse = jnp.linalg.inv(jnp.array(rows))
        return lambda known: list(inverse @ jnp.stack(known))
    for pivot, below, right in order:
        matrix[pivot, pivot] = 1 / matrix[pivot, pivot]
        for i in below:
            matrix[i, pivot] *= matrix[pivot, pivot]
            for j in right:
                matrix[i, j] = matrix.get((i, j), 0.0) - matrix[i, pivot] * matrix[pivot, j]

    def solve(known: list[Array]) -> list[Array]:
        found = list(known)
        for pivot, below, _ in order:
            for i in below:
                found[i] -= matrix[i, pivot] * found[pivot]
        for pivot, _, right in reversed(order):
            for j in right:
                found[pivot] -= matrix[pivot, j] * found[j]
            found[pivot] *= matrix[pivot, pivot]
        return found

    return solve


def _elimination(
    pattern: set[tuple[int, int]], size: int
) -> list[tuple[int, list[int], list[int]]]:
    """Each pivot with its rows and columns, in Markowitz's order, which fills in little."""
    filled, left, order = np.zeros((size, size), bool), np.ones(size, bool), []
    filled[tuple(np.transpose(list(pattern)))] = True
    for _ in range(size):
        products = (filled.sum(axis=0) - 1) * (filled.sum(axis=1) - 1)
        pivot = int(np.where(left, products, np.inf).argmin())
        left[pivot] = False
        below, right = (np.flatnonzero(line & left) for line in (filled[:, pivot], filled[pivot]))
        filled[np.ix_(below, right)] = True
        filled[pivot] = filled[:, pivot] = False
        order.append((pivot, below.tolist(), right.tolist()))
    return order
