"""`Model`: identified first-order equations, as a system to simulate and to design for."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from jid.base.arrays import require_key, whole_number
from jid.base.expression import Derivative, Expression, Functions, Name, evaluate, nodes
from jid.base.parsing import Vocabulary, names_in, parse_term
from jid.frontends.ode.experiment import ODEExperiment
from jid.solver.certificate import Status
from jid.studies.design.ensemble import Ensemble
from jid.studies.fit import Fit

Forcings = Mapping[str, Callable[[Array], Array]]
Setup = Callable[[PyTree], tuple[PyTree, Forcings]]


class _Field(eqx.Module):
    coefficients: tuple[Float[Array, " terms"], ...]
    functions: Functions
    terms: tuple[tuple[Expression, ...], ...] = eqx.field(static=True)
    states: tuple[str, ...] = eqx.field(static=True)

    def __call__(self, t: Array, state: PyTree, forcings: Forcings) -> Array:
        by_name = (
            state
            if isinstance(state, Mapping)
            else dict(zip(self.states, jnp.ravel(state), strict=True))
        )
        known = {"t": t, **by_name}

        def leaf(node: Any) -> Array:
            return (
                known[node.name] if node.name in known else _Forcing(node.name)(t, state, forcings)
            )

        values = [[evaluate(term, leaf, self.functions) for term in side] for side in self.terms]
        pairs = zip(self.coefficients, values, strict=True)
        return jnp.stack([sum(c * term for c, term in zip(*pair, strict=True)) for pair in pairs])


class _Forcing(eqx.Module):
    name: str = eqx.field(static=True)

    def __call__(self, t: Array, state: PyTree, forcings: Forcings | None) -> Array:
        if not isinstance(forcings, Mapping) or self.name not in forcings:
            raise ValueError(
                f"The model has no equation for {self.name!r}, so setup must return "
                f"(initial_state, {{{self.name!r}: a function of t}})."
            )
        return forcings[self.name](t)


class Model(eqx.Module):
    """The ODE of a `Fit` with one equation `dt(name) ~ …` for each state.

    Every other variable in the terms is a forcing, which each experiment supplies.
    """

    fit: Fit
    field: _Field
    forcings: tuple[str, ...] = eqx.field(static=True)

    def __init__(self, fit: Fit, functions: Functions | None = None) -> None:
        if not isinstance(fit, Fit):
            raise TypeError("A Model is made from the result of jid.identify.")
        functions = dict(functions or {})
        texts = [text for each in fit.equations for text in (each.target, *each.terms)]
        names = [name for name in names_in(" + ".join(texts)) if name not in ("t", "pi")]
        words = Vocabulary(["t"], names, functions)
        states = tuple(
            _state(parse_term(each.target, words), each.target) for each in fit.equations
        )
        terms = tuple(tuple(parse_term(t, words) for t in each.terms) for each in fit.equations)
        if len(set(states)) < len(states):
            raise ValueError("A Model needs one equation for each state, but a state has two.")
        if any(isinstance(node, Derivative) for side in terms for t in side for node in nodes(t)):
            raise ValueError("A Model's terms hold no derivatives: write first-order equations.")
        if any(each.status == Status.INVALID for each in fit.equations):
            raise ValueError("An invalid fit has no coefficients to simulate.")
        self.fit, self.forcings = fit, tuple(name for name in names if name not in states)
        coefficients = tuple(jnp.asarray(each.coefficients) for each in fit.equations)
        self.field = _Field(coefficients, functions, terms, states)

    @property
    def states(self) -> tuple[str, ...]:
        return self.field.states

    def experiment(
        self,
        span: tuple[float, float],
        setup: Setup | None = None,
        *,
        formula: str | None = None,
        **options: Any,
    ) -> ODEExperiment:
        """An `ODEExperiment` on the fitted system.

        `setup(input)` returns the initial state, and each forcing by name as a function of time.
        The default `formula` fits every target to all the terms of the fit.
        """
        equations = self.fit.equations
        terms = dict.fromkeys(term for each in equations for term in each.terms)
        targets = ", ".join(each.target for each in equations)
        return ODEExperiment(
            self.field,
            formula or f"{targets} ~ {' + '.join(terms)}",
            self.states,
            span,
            setup=setup,
            signals={name: _Forcing(name) for name in self.forcings},
            functions=self.field.functions,
            **options,
        )

    def ensemble(
        self,
        span: tuple[float, float],
        setup: Setup | None = None,
        *,
        key: Array,
        members: int = 4,
        **options: Any,
    ) -> Ensemble:
        """That experiment for the fitted coefficients, then for others that the data allow."""
        require_key(key)
        nominal = self.experiment(span, setup, **options)

        def member(key: Array) -> ODEExperiment:
            keys = jax.random.split(key, len(self.states))
            drawn = tuple(
                each.coefficients + each.scatter @ jax.random.normal(own, np.shape(each.terms))
                for each, own in zip(self.fit.equations, keys, strict=True)
            )
            return eqx.tree_at(lambda e: e.field.coefficients, nominal, drawn)

        keys = jax.random.split(key, whole_number(members, "members", 1, 4_096))
        return Ensemble([nominal, *map(member, keys[1:])])


def _state(target: Expression, text: str) -> str:
    match target:
        case Derivative(_, 1, Name(name)):
            return name
    raise ValueError(f"A Model needs targets such as dt(x), not {text!r}.")
