"""The paper's table of errors, computed afresh."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, SupportsFloat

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

Row = dict[str, str | float]

DRAWS = 5
_STEP = 1e-3


class Draw(NamedTuple):
    """One draw of one example. `picture(ax)` draws its panel of the paper's Figure 1."""

    error: float
    rank: int
    terms: int
    status: Status
    picture: figure.Picture


@dataclass(frozen=True)
class Reproduction:
    """The examples, on `cells` × `cells` meshes and for matrices of order `order`."""

    seed: int = 0
    cells: int = 100
    order: int = 1_000

    def row(self, name: str, advance: Callable[[int], None]) -> tuple[Row, Draw]:
        """The table's row for an example, and its median draw. `advance` gets `DRAWS` in all."""
        paper_error, draws = EXAMPLES[name]
        started, found = time.perf_counter(), []
        for draw in draws(self):
            found.append(draw)
            advance(1)
        advance(DRAWS - len(found))
        median = sorted(found, key=lambda draw: draw.error)[len(found) // 2]
        row: Row = {
            "example": name,
            "error": median.error,
            "paper_error": paper_error,
            "rank": median.rank,
            "terms": median.terms,
            "status": str(median.status),
            "draws": len(found),
        }
        if name == "hankel":
            row["rank_with_one_probe"] = next(self._matrices(families.hankel, probes=1)).rank
        return row | {"seconds": time.perf_counter() - started}, median

    def _keys(self) -> Array:
        return jax.random.split(jax.random.key(self.seed), DRAWS)

    def _allen_cahn(self) -> Iterator[Draw]:
        experiment, sampler, truth = allen_cahn(self.cells)
        for key in self._keys():
            data = experiment.simulate(sampler(key))
            recovery = recover(assemble(data, experiment.formula))
            error = _mixed_terms_summed(np.asarray(recovery.coefficients) - truth)
            picture = functools.partial(
                figure.field, unit_square(self.cells).mesh, data.variables["u"], "Allen–Cahn: u"
            )
            yield _draw(np.abs(error).max(), [recovery], picture)

    @functools.cached_property
    def _flow(self) -> cavity.CavityFlow:
        return cavity.cavity(self.cells)

    def _momentum(self) -> Iterator[Draw]:
        # The components share no term, so the paper's 16 columns are two blocks of 8.
        data, truth = self._flow.fields, cavity.momentum_truth()[:, None]
        parts = [recover(data.assemble(formula)) for formula in cavity.MOMENTUM]
        errors = [_mixed_terms_summed(np.asarray(part.coefficients) - truth) for part in parts]
        yield _draw(np.abs(errors).max(), parts, functools.partial(figure.flow, self._flow))

    def _continuity(self) -> Iterator[Draw]:
        recovery = recover(self._flow.fields.assemble(cavity.CONTINUITY, test="p"))
        vector = np.ravel(recovery.coefficients)
        error = np.abs(vector / vector[0] - cavity.CONTINUITY_TRUTH).max()
        yield _draw(error, [recovery], functools.partial(figure.flow, self._flow))

    def _lorenz(self) -> Iterator[Draw]:
        experiment, _, truth = odes.lorenz()
        data = experiment.simulate(odes.LORENZ_START, round(40 / _STEP) + 1)
        recovery = recover(assemble(data, experiment.formula))
        picture = functools.partial(figure.orbit, data, ("x", "z"), "Lorenz")
        yield _draw(np.abs(recovery.coefficients - truth).max(), [recovery], picture)

    def _duffing(self) -> Iterator[Draw]:
        experiment, sampler, truth = odes.duffing()
        for key in self._keys():
            data = experiment.simulate(sampler(key), round(100 / _STEP) + 1)
            recovery = recover(assemble(data, experiment.formula))
            # As in the paper, the equation is divided by the coefficient of u″.
            found = np.asarray(recovery.coefficients)
            error = np.abs(np.r_[found, [[1.0]]] / found[0] - np.r_[truth, [[1.0]]] / truth[0])
            picture = functools.partial(figure.orbit, data, ("u", "v"), "Duffing")
            yield _draw(error.max(), [recovery], picture)

    def _matrices(self, kind: Callable[[int], MatrixFamily], probes: int) -> Iterator[Draw]:
        family, title = kind(self.order), kind.__name__.capitalize()
        for key in self._keys():
            first, second = jax.random.split(key)
            truth = jax.random.normal(first, (family.size,))
            matrix, vectors = family.matrix(truth), jax.random.normal(second, (self.order, probes))
            recovery = recover_matrix(family, right=(vectors, matrix @ vectors))
            picture = functools.partial(figure.matrix, np.array(matrix[:24, :24]), title)
            yield _draw(np.linalg.norm(recovery.coefficients - truth), [recovery], picture)


# The paper's error, and the draws of each example.
EXAMPLES: dict[str, tuple[float, Callable[[Reproduction], Iterator[Draw]]]] = {
    "allen-cahn": (1.5e-12, Reproduction._allen_cahn),
    "cavity-momentum": (3.8e-15, Reproduction._momentum),
    "cavity-continuity": (6.7e-16, Reproduction._continuity),
    "lorenz": (5.2e-9, Reproduction._lorenz),
    "duffing": (1.1e-10, Reproduction._duffing),
    "hankel": (3.5e-11, lambda run: run._matrices(families.hankel, probes=2)),
    "circulant": (1.6e-13, lambda run: run._matrices(families.circulant, probes=1)),
}


def _mixed_terms_summed(errors: np.ndarray) -> np.ndarray:
    """The second and third terms are u_xy and u_yx, of which only the sum is determined."""
    return np.concatenate([errors[:1], errors[1:2] + errors[2:3], errors[3:]])


def _draw(error: SupportsFloat, parts: Sequence[Recovery], picture: figure.Picture) -> Draw:
    return Draw(
        error=float(error),
        rank=sum(int(part.certificate.rank) for part in parts),
        terms=sum(len(part.coefficients) for part in parts),
        status=Status(max(int(np.max(part.certificate.status)) for part in parts)),
        picture=picture,
    )
