"""`NodalFields`: from a finite-element solution to a `LinearSystem`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax import Array

from jid.fem.galerkin import Galerkin
from jid.fem.layout import Layout
from jid.fem.space import Space, cells_of, components, finest
from jid.formula.expression import Functions, UserFunctions
from jid.formula.formula import check_names, expand, parse
from jid.formula.parsing import Vocabulary
from jid.runtime.arrays import nonnegative, real_array, require_finite, require_x64
from jid.solver.noise import NoiseOption, noise_by_name, sensors_among
from jid.solver.system import Entries, LinearSystem

if TYPE_CHECKING:
    from skfem import Basis

Key = str | tuple[str, ...]
Named = TypeVar("Named", bound=Key)
Bases: TypeAlias = "Basis | Mapping[Key, Basis]"
Indices = np.ndarray | Sequence[int] | Mapping[Key, np.ndarray | Sequence[int]]

_MOST_CANDIDATE_FIELDS = 6


class NodalFields(eqx.Module):
    """Fields on a scikit-fem mesh: `NodalFields(basis, {"u": u, "f": f})`.

    Args:
        bases: One `skfem.Basis` for all variables, or a dict with the keys of `variables`.
        variables: The coefficients of each field, or a single number. On a vector or composite
            basis the key names the components, as in `("u", "v")`.
        dirichlet: Coefficients inside the domain that were held fixed, so that the equation does
            not hold there: indices, or a dict of them by key. The boundary is always left out.

    Example:
        >>> import skfem
        >>> basis = skfem.Basis(skfem.MeshLine(np.linspace(0, 1, 9)), skfem.ElementLineP2())
        >>> x = basis.doflocs[0]
        >>> fit = jid.identify(jid.NodalFields(basis, {"u": x**2, "f": 6 + x}), "f ~ dx(u, 2) + x")
        >>> fit["f"].coefficients.round(6).tolist()
        [3.0, 1.0]
    """

    layout: Layout
    variables: dict[str, Array]

    def __init__(
        self, bases: Bases, variables: Mapping[Named, Entries], dirichlet: Indices = ()
    ) -> None:
        if not isinstance(variables, Mapping):
            raise TypeError('NodalFields takes a basis and a dict, such as {"u": u, "f": f}.')
        arrays = {key: real_array(value, f"Variable {key!r}") for key, value in variables.items()}
        for key, array in arrays.items():
            require_finite(array, f"Variable {key!r}")
        field_bases = {key: _entry(bases, key) for key, array in arrays.items() if array.ndim}
        scalars = {key: list(components(basis)) for key, basis in field_bases.items()}
        if not field_bases:
            raise ValueError("NodalFields needs at least one field of nodal values.")
        reference = finest(list(field_bases.values()))
        cells = cells_of(reference)
        check_names([*cells.axes, *(name for key in arrays for name in _names(key))])

        self.variables = {_names(key)[0]: array for key, array in arrays.items() if not array.ndim}
        spaces: dict[tuple[int, bytes], Space] = {}
        homes = []
        for key, basis in field_bases.items():
            _require_fit(key, arrays[key], basis, len(scalars[key]))
            held = _held(dirichlet, key, basis.N)
            for name, (element, places) in zip(_names(key), scalars[key], strict=True):
                fixed = np.flatnonzero(np.isin(places, held))
                kind = id(element), fixed.tobytes()
                if kind not in spaces:
                    spaces[kind] = Space(reference.with_element(element), fixed)
                homes.append((name, list(spaces).index(kind)))
                with jax.ensure_compile_time_eval():
                    self.variables[name] = arrays[key][places]
        self.layout = Layout(cells, tuple(spaces.values()), tuple(homes))

    def assemble(
        self,
        formula: str | Sequence[str],
        *,
        test: str | None = None,
        functions: Functions | None = None,
        noise: NoiseOption = None,
        inputs: Sequence[str] = (),
        tolerance: float | None = None,
    ) -> LinearSystem:
        """The weak form of `formula`, with a row for each basis function off the boundary.

        Args:
            formula: `targets ~ terms`, with the axes `x`, `y` and `z`.
            test: The field whose basis is tested against; by default the formula's richest.
            functions, noise, inputs: As for `Samples`, except that noise needs a stated size.
            tolerance: The relative residual that the solver may have left. By default, 30
                times what the fit leaves, up to 1e-6.

        Returns:
            The `LinearSystem`. This works under `jit`, `vmap` and `grad`.
        """
        require_x64()
        fields, axes = self.layout.fields, self.layout.cells.axes
        parsed = parse(formula, Vocabulary(axes, list(self.variables), functions or ()))
        used = [name for name in fields if name in parsed.names] or list(fields)
        if test is None:
            test = max(used, key=lambda name: (fields[name].continuous, fields[name].size))
        if test not in fields:
            raise ValueError(f"test must name one of the fields {', '.join(fields)}, not {test!r}.")
        if any(self.variables[name].ndim > 1 for name in fields):
            raise ValueError("These NodalFields are a batch: call assemble under jax.vmap.")
        if not len(fields[test].free):
            raise ValueError("Every basis function lies on the boundary: refine the mesh.")
        noisy = noise_by_name(noise, fields, sensors_among(list(self.variables), inputs, fields))
        stated = {name: noisy[name].deviation(self.variables[name]) for name in noisy}
        texts = zip(parsed.columns, parsed.terms + parsed.targets, strict=True)
        return Galerkin(
            layout=self.layout,
            variables=self.variables,
            functions=UserFunctions(functions),
            stated=stated,
            tolerance=None if tolerance is None else nonnegative(tolerance, "tolerance"),
            formula=parsed,
            terms=tuple(self.layout.parts(column, text, test) for column, text in texts),
            test=test,
            inputs=tuple(inputs),
        ).system({}, {})

    def with_values(self, values: Mapping[str, Array]) -> "NodalFields":
        """Returns a copy in which `values`, a dict by name, replace those variables."""
        return eqx.tree_at(lambda data: data.variables, self, {**self.variables, **values})

    def scrambled(self) -> "NodalFields":
        """Returns random values in the range of each field: only identities hold there."""
        random = np.random.default_rng(0)

        def like(values: np.ndarray) -> Array:
            size = max(np.ptp(values), np.abs(values).max() / 2) or 1.0
            return real_array(values.min() + size * random.random(values.shape), "values")

        return self.with_values(
            {n: like(np.asarray(self.variables[n])) for n in self.layout.fields}
        )

    def candidates(self) -> list[str]:
        """Returns terms for advice to try: monomials, derivatives and advection, simplest first."""
        fields, axes = self.layout.fields, self.layout.cells.axes
        if len(fields) > _MOST_CANDIDATE_FIELDS:
            return ["1", *fields]
        smooth = [name for name, space in fields.items() if space.continuous]
        pairs = [(a, b) for place, a in enumerate(axes) for b in axes[place:]]
        return [
            *expand(f"poly({', '.join(fields)}, degree={5 if len(fields) <= 2 else 3})"),
            *(f"d{axis}({name})" for name in smooth for axis in axes),
            *(f"d{a}(d{b}({name}))" for name in smooth for a, b in pairs),
            *(f"{by}*d{axis}({name})" for name in smooth for by in smooth for axis in axes),
        ]


def _names(key: Key) -> tuple[str, ...]:
    return key if isinstance(key, tuple) else (key,)


def _entry(bases: Bases, key: Key) -> "Basis":
    if isinstance(bases, Mapping) and key not in bases:
        raise ValueError(f"bases has no entry for {key!r}.")
    return bases[key] if isinstance(bases, Mapping) else bases


def _require_fit(key: Key, values: Array, basis: "Basis", count: int) -> None:
    if values.shape != (basis.N,):
        raise ValueError(
            f"Variable {key!r} has the shape {values.shape}, but its basis has {basis.N} functions."
        )
    if len(_names(key)) != count:
        raise ValueError(
            f"The basis of {key!r} has {count} component(s), so its key needs as many names."
        )


def _held(dirichlet: Indices, key: Key, size: int) -> np.ndarray:
    held = np.ravel(dirichlet.get(key, ()) if isinstance(dirichlet, Mapping) else dirichlet)
    if held.size and (held.dtype.kind not in "iu" or held.min() < 0 or held.max() >= size):
        raise ValueError(f"dirichlet must hold indices from 0 to {size - 1:,} for {key!r}.")
    return held
