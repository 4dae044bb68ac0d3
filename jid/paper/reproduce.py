"""The paper's table of errors, computed afresh."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jid.fitting.assemble import assemble
from jid.matrices import families
from jid.matrices.family import MatrixFamily
from jid.matrices.recovery import recover_matrix
from jid.paper import cavity, figure, odes
from jid.paper.allen_cahn import allen_cahn, unit_square
from jid.solver.certificate import Status
from jid.solver.recover import Recovery, recover

DRAWS = 5
_STEP = 1e-3


class Outcome(NamedTuple):
    """One draw of one example. `picture(ax)` draws its panel of the paper's Figure 1."""

    error: float
    rank: int
    terms: int
    status: Status
    picture: Callable[[Any], None]


@dataclass(frozen=True)
class Reproduction:
    """The examples, on `cells` × `cells` meshes and for matrices of order `order`."""

    seed: int = 0
    cells: int = 100
    order: int = 1_000

    def row(self, name: str, advance: Callable[[int], None]) -> tuple[dict[str, Any], Outcome]:
        """The table's row for an example, and its median draw. `advance` gets `DRAWS` in all."""
        paper_error, draws = EXAMPLES[name]
        started, outcomes = time.perf_counter(), []
        for outcome in draws(self):
            outcomes.append(outcome)
            advance(1)
        advance(DRAWS - len(outcomes))
        median = sorted(outcomes, key=lambda outcome: outcome.error)[len(outcomes) // 2]
        row = {
            "example": name,
            "error": median.error,
            "paper_error": paper_error,
            "rank": median.rank,
            "terms": median.terms,
            "status": str(median.status),
            "draws": len(outcomes),
        }
        if name == "hankel":
            row["rank_with_one_probe"] = next(self._matrices(families.hankel, probes=1)).rank
        return row | {"seconds": time.perf_counter() - started}, median

    def _keys(self) -> Array:
        return jax.random.split(jax.random.key(self.seed), DRAWS)

    def _allen_cahn(self) -> Iterator[Outcome]:
        experiment, sampler, truth = allen_cahn(self.cells)
        for key in self._keys():
            data = experiment.simulate(sampler(key))
            recovery = recover(assemble(data, experiment.formula))
            error = _mixed_terms_summed(np.asarray(recovery.coefficients) - truth)
            picture = functools.partial(
                figure.field, unit_square(self.cells).mesh, data.variables["u"], "Allen–Cahn: u"
            )
            yield _outcome(np.abs(error).max(), [recovery], picture)

    @functools.cached_property
    def _flow(self) -> cavity.Flow:
        return cavity.cavity(self.cells)

    def _momentum(self) -> Iterator[Outcome]:
        # The components share no term, so the paper's 16 columns are two blocks of 8.
        data, truth = self._flow.fields, cavity.momentum_truth()[:, None]
        parts = [recover(data.assemble(formula)) for formula in cavity.MOMENTUM]
        errors = [_mixed_terms_summed(np.asarray(part.coefficients) - truth) for part in parts]
        yield _outcome(np.abs(errors).max(), parts, functools.partial(figure.flow, self._flow))

    def _continuity(self) -> Iterator[Outcome]:
        recovery = recover(self._flow.fields.assemble(cavity.CONTINUITY, test="p"))
        vector = np.ravel(recovery.coefficients)
        error = np.abs(vector / vector[0] - cavity.CONTINUITY_TRUTH).max()
        yield _outcome(error, [recovery], functools.partial(figure.flow, self._flow))

    def _lorenz(self) -> Iterator[Outcome]:
        experiment, _, truth = odes.lorenz()
        data = experiment.simulate(odes.LORENZ_START, round(40 / _STEP) + 1)
        recovery = recover(assemble(data, experiment.formula))
        picture = functools.partial(figure.orbit, data, ("x", "z"), "Lorenz")
        yield _outcome(np.abs(recovery.coefficients - truth).max(), [recovery], picture)

    def _duffing(self) -> Iterator[Outcome]:
        experiment, sampler, truth = odes.duffing()
        for key in self._keys():
            data = experiment.simulate(sampler(key), round(100 / _STEP) + 1)
            recovery = recover(assemble(data, experiment.formula))
            # As in the paper, the equation is divided by the coefficient of u″.
            found = np.asarray(recovery.coefficients)
            error = np.abs(np.r_[found, [[1.0]]] / found[0] - np.r_[truth, [[1.0]]] / truth[0])
            picture = functools.partial(figure.orbit, data, ("u", "v"), "Duffing")
            yield _outcome(error.max(), [recovery], picture)

    def _matrices(self, kind: Callable[[int], MatrixFamily], probes: int) -> Iterator[Outcome]:
        family, title = kind(self.order), kind.__name__.capitalize()
        for key in self._keys():
            first, second = jax.random.split(key)
            truth = jax.random.normal(first, (family.size,))
            matrix, vectors = family.matrix(truth), jax.random.normal(second, (self.order, probes))
            recovery = recover_matrix(family, right=(vectors, matrix @ vectors))
            picture = functools.partial(figure.matrix, np.array(matrix[:24, :24]), title)
            yield _outcome(np.linalg.norm(recovery.coefficients - truth), [recovery], picture)


# The paper's error, and the draws of each example.
EXAMPLES: dict[str, tuple[float, Callable[[Reproduction], Iterator[Outcome]]]] = {
    "allen-cahn": (1.5e-12, Reproduction._allen_cahn),
    "cavity-momentum": (3.8e-15, Reproduction._momentum),
    "cavity-continuity": (6.7e-16, Reproduction._continuity),
    "lorenz": (5.2e-9, Reproduction._lorenz),
    "duffing": (1.1e-10, Reproduction._duffing),
    "hankel": (3.5e-11, lambda own: own._matrices(families.hankel, probes=2)),
    "circulant": (1.6e-13, lambda own: own._matrices(families.circulant, probes=1)),
}


def _mixed_terms_summed(errors: np.ndarray) -> np.ndarray:
    """The second and third terms are u_xy and u_yx, of which only the sum is determined."""
    return np.concatenate([errors[:1], errors[1:2] + errors[2:3], errors[3:]])


def _outcome(error: Any, parts: Sequence[Recovery], picture: Callable[[Any], None]) -> Outcome:
    return Outcome(
        error=float(error),
        rank=sum(int(part.certificate.rank) for part in parts),
        terms=sum(len(part.coefficients) for part in parts),
        status=Status(max(int(np.max(part.certificate.status)) for part in parts)),
        picture=picture,
    )
