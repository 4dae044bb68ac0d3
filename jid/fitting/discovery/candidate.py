"""`Candidate`: a law whose terms are products of states and inputs, without its coefficients."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from jid.fitting.discovery.shapes import Shape
from jid.formula.expression import Shift

HIGHEST_DEGREE = 3


class Factor(NamedTuple):
    """A variable, or a `shape` of it. The outputs are numbered first, and then the inputs.

    The `level` is the order of its derivative or, in discrete time, how many steps older it is than
    the latest value that the law may read.
    """

    level: int
    variable: int
    shape: Shape = Shape()


class Term(NamedTuple):
    """A product in the equation of one output."""

    output: int
    factors: tuple[Factor, ...]

    @property
    def complexity(self) -> float:
        """One for a linear term, half more for each further factor, and that of its shapes."""
        shapes = sum(factor.shape.complexity for factor in self.factors)
        return 1 + max(len(self.factors) - 1, 0) / 2 + shapes


class Candidate(NamedTuple):
    """Each output has one of the `orders`, and each input one of the `delays`.

    The `timing` says what an ODE's inputs do between samples, as `hold` does in `cubics`.
    """

    discrete: bool
    orders: tuple[int, ...]
    delays: tuple[float, ...]
    terms: tuple[Term, ...] = ()
    timing: int | None = None

    @property
    def factors(self) -> set[Factor]:
        return {factor for term in self.terms for factor in term.factors}

    @property
    def degree(self) -> int:
        """A shape counts as of the second."""
        return max(round(2 * term.complexity - 1) for term in self.terms)

    @property
    def linear(self) -> bool:
        return self.degree == 1

    @property
    def overhead(self) -> float:
        """Each delay and each derivative of an input counts as a term, and each state as more.

        Otherwise the derivative of a whole equation would be as simple, since it has no constant.
        """
        inputs = (f for term in self.terms for f in term.factors if f.variable >= len(self.orders))
        derivatives = 0 if self.discrete else sum(factor.level for factor in inputs)
        shifts = sum(delay > 0 for delay in self.delays) + (self.timing is not None) / 2
        return 1.5 * sum(self.orders) + shifts + derivatives

    @property
    def differentiated(self) -> set[int]:
        """The variables of which a term holds a derivative."""
        return {f.variable for f in self.factors if f.level and not self.discrete}

    def with_terms(self, terms: Sequence[Term]) -> "Candidate":
        ordered = sorted(set(terms), key=lambda term: (term.output, term.complexity, term.factors))
        used = {factor.variable - len(self.orders) for term in terms for factor in term.factors}
        delays = tuple(delay * (place in used) for place, delay in enumerate(self.delays))
        return self._replace(terms=tuple(ordered), delays=delays)

    def without_input_derivatives(self) -> "Candidate":
        """Each input takes the place of its derivatives."""

        def plain(factor: Factor) -> Factor:
            return factor._replace(level=0) if factor.variable >= len(self.orders) else factor

        return self.with_terms([Term(j, tuple(map(plain, factors))) for j, factors in self.terms])

    def dictionary(self, degree: int, input_levels: int = 0, most: float = math.inf) -> "Candidate":
        """With every term up to this `degree`, and above one with dry friction and sines.

        Derivatives of inputs, up to the order `input_levels`, enter only linearly. The degree
        falls until all equations together have no more products than the `most`.
        """
        outputs = len(self.orders)
        states = [Factor(k, j) for j, order in enumerate(self.orders) for k in range(order)]
        inputs = range(outputs, outputs + len(self.delays))
        # A law in discrete time reads an input at the time of its target only for feedthrough.
        mixed = [f for f in states if f.level < 2] + [Factor(int(self.discrete), j) for j in inputs]
        while degree > 1 and outputs * math.comb(len(mixed) + degree, degree) > most:
            degree -= 1
        products = [
            factors
            for count in range(2, degree + 1)
            for factors in itertools.combinations_with_replacement(sorted(mixed), count)
        ]
        terms = []
        for output, order in enumerate(self.orders):
            levels = order if self.discrete else min(input_levels, order)
            linear = [*states, *(Factor(k, j) for j in inputs for k in range(levels + 1))]
            if degree > 1 and order in (1, 2) and not self.discrete:
                linear.append(Factor(order - 1, output, Shape("sign")))
            if degree > 1 and len(states) > 1 and not self.discrete:
                linear += [Factor(0, j, Shape("sin")) for j in range(outputs)]
            terms += [Term(output, factors) for factors in [(), *zip(linear), *products]]
        return self.with_terms(terms)

    def formulas(self, names: Sequence[str], step: float) -> list[str]:
        """One for each output. The `step` is that of a law in discrete time."""
        found = []
        for output, order in enumerate(self.orders):
            name = names[output]
            target = _shifted(name, step) if self.discrete else _derivative(name, order)
            products = (Counter(term.factors) for term in self.terms if term.output == output)
            terms = [
                "*".join(self._power(f, power, names, step) for f, power in powers.items()) or "1"
                for powers in products
            ]
            found.append(f"{target} ~ {' + '.join(terms)}")
        return found

    def _power(self, factor: Factor, power: int, names: Sequence[str], step: float) -> str:
        place = factor.variable - len(self.orders)
        delay = self.delays[place] if place >= 0 else 0.0
        if self.discrete:
            steps = (place >= 0) - factor.level - round(delay / step)
            text = _shifted(names[factor.variable], steps * step)
        else:
            text = _derivative(_shifted(names[factor.variable], -delay), factor.level)
        text = factor.shape.text(text)
        return f"{text}^{power}" if power > 1 else text


def _shifted(name: str, by: float) -> str:
    return str(Shift(name, "t", float(f"{by:.10g}"))) if by else name


def _derivative(text: str, order: int) -> str:
    if order > 1:
        return f"dt({text}, {order})"
    return f"dt({text})" if order else text
