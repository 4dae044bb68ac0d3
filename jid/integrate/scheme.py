"""One step of any diffrax solver for ODEs, outside `diffeqsolve` and its host callbacks."""

import typing

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix
from jax import Array
from jaxtyping import Float, PyTree

from jid.integrate.flow import State
from jid.integrate.methods import Velocity, explicit_step

_TIGHTEST = 1e-12
# Newton's method cannot get much closer than this when the Jacobian is ill-conditioned.
_TIGHTEST_IMPLICIT = 1e-10


class Scheme(eqx.Module):
    """A diffrax solver, with the accuracy that is asked of it."""

    solver: diffrax.AbstractSolver
    rtol: float = eqx.field(static=True)
    order: int = eqx.field(static=True)

    def __init__(self, solver: diffrax.AbstractSolver, rtol: float | None) -> None:
        if not isinstance(solver, diffrax.AbstractSolver):
            raise TypeError("solver must be a diffrax solver, such as diffrax.Kvaerno5().")
        self.solver = solver
        self.order = int(solver.order(self._terms(lambda _, y: y)) or 1)
        if rtol is None:
            rtol = max(
                10.0 ** (-2 * self.order - 2), _TIGHTEST_IMPLICIT if self.implicit else _TIGHTEST
            )
        if not 1e-14 <= rtol <= 0.1:
            raise ValueError(f"rtol must lie between 1e-14 and 0.1, not {rtol!r}.")
        self.rtol = float(rtol)
        self.solver = self._prepared(solver)

    @property
    def implicit(self) -> bool:
        return isinstance(_unwrapped(self.solver), diffrax.AbstractImplicitSolver)

    @property
    def tableau(self) -> diffrax.ButcherTableau | None:
        """That of an explicit Runge–Kutta method, which is all that such a method is."""
        tableau = self.solver.tableau if isinstance(self.solver, diffrax.AbstractERK) else None
        return tableau if isinstance(tableau, diffrax.ButcherTableau) else None

    def march(
        self, velocity: Velocity, times: Float[Array, " nodes"], start: State, unrolled: bool
    ) -> tuple[Float[Array, "nodes states"], State]:
        """The states at `times`, and an implicit solver's error estimate (inf if it failed)."""
        # Newton's tolerances apply to rates, so time is measured in units of the whole run.
        first, length = times[0], times[-1] - times[0]
        terms = self._terms(lambda s, y: length * velocity(first + length * s, y))

        def general(
            carry: tuple[State, PyTree], span: tuple[Array, Array]
        ) -> tuple[PyTree, PyTree]:
            y, memory = carry
            y, error, _, memory, result = self.solver.step(terms, *span, y, None, memory, False)
            error = jnp.zeros_like(y) if error is None else jnp.abs(error)
            return (y, memory), (y, jnp.where(result == diffrax.RESULTS.successful, error, jnp.inf))

        if (tableau := self.tableau) is not None:

            def explicit(y: State, span: tuple[Array, Array]) -> tuple[PyTree, PyTree]:
                y, error = explicit_step(tableau, velocity, *span, y, unrolled=unrolled)
                return y, (y, error)

            _, (states, errors) = jax.lax.scan(explicit, start, (times[:-1], jnp.diff(times)))
        else:
            times = (times - first) / length
            memory = self.solver.init(terms, times[0], times[1], start, None)
            _, (states, errors) = jax.lax.scan(general, (start, memory), (times[:-1], times[1:]))
        return jnp.concatenate([start[None], states]), errors.sum(axis=0)

    def _terms(self, velocity: Velocity) -> diffrax.AbstractTerm:
        term = diffrax.ODETerm(lambda t, y, _: velocity(jnp.asarray(t), y))
        structure = self.solver.term_structure
        if typing.get_origin(structure) is diffrax.MultiTerm and self.implicit:
            # An IMEX method takes the whole field as its stiff part.
            return diffrax.MultiTerm(diffrax.ODETerm(lambda _, y, __: jnp.zeros_like(y)), term)
        if structure is not diffrax.AbstractTerm:
            raise ValueError(
                f"{type(self.solver).__name__} needs a split or stochastic equation; "
                "choose a solver for one vector field."
            )
        return term

    def _prepared(self, solver: diffrax.AbstractSolver) -> diffrax.AbstractSolver:
        """Give Newton's method its tolerances, and let both modes of differentiation through."""
        if isinstance(solver, diffrax.AbstractWrappedSolver):
            return eqx.tree_at(lambda s: s.solver, solver, self._prepared(solver.solver))
        if isinstance(solver, diffrax.AbstractImplicitSolver) and _has_no_tolerance(solver):
            # diffrax's default gives up on easy steps when the tolerance is this tight.
            chord: optimistix.AbstractRootFinder = optimistix.Chord(
                self.rtol, self.rtol, optimistix.max_norm
            )
            solver = eqx.tree_at(lambda s: s.root_finder, solver, chord)
        if isinstance(solver, diffrax.AbstractRungeKutta):
            solver = eqx.tree_at(
                lambda s: s.scan_kind, solver, "bounded", is_leaf=lambda node: node is None
            )
        return solver


def _unwrapped(solver: diffrax.AbstractSolver) -> diffrax.AbstractSolver:
    return (
        _unwrapped(solver.solver) if isinstance(solver, diffrax.AbstractWrappedSolver) else solver
    )


def _has_no_tolerance(solver: diffrax.AbstractImplicitSolver) -> bool:
    """By default, a root finder leaves its tolerance to the controller of `diffeqsolve`."""
    return not eqx.is_array_like(solver.root_finder.rtol)
