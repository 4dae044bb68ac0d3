"""`Study`: the trials of a Monte Carlo run, and what they add up to."""

import enum
import itertools
import math
import os
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree
from scipy.special import betaincinv

from jid.formula.formula import Blocks
from jid.io.atomic import write_arrays
from jid.montecarlo.summary import Summary, best_first
from jid.montecarlo.verdict import Concluded, Verdict, trial_status
from jid.runtime.arrays import key_data
from jid.runtime.batches import rows_of
from jid.solver.certificate import RECOVERED, Certificate, Status
from jid.solver.experiment import Experiment, run_once
from jid.solver.recover import recover

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
# An input with more entries than this, such as a field, stays out of a table.
_MOST_INPUT_COLUMNS = 256


class Diagnosis(enum.StrEnum):
    """Why one input does, or does not, identify the system. Each is also a string.

    Attributes:
        IDENTIFIES: Every equation is certified.
        UNLUCKY: This input does not identify the system, though almost every other does.
        NO_INPUT, ILL_CONDITIONED, INCONCLUSIVE: It does not, and this is the study's `Verdict`.
        MISFIT: The dictionary cannot explain the response.
        FAILED: The experiment blew up, or could not be computed.
    """

    IDENTIFIES = "identifies"
    UNLUCKY = "unlucky"
    NO_INPUT = "no_input"
    ILL_CONDITIONED = "ill_conditioned"
    MISFIT = "misfit"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"


class Study(Concluded):
    """The result of `monte_carlo`.

    Its arrays are NumPy's, with the kept trials along the first axis: all, unless `keep` was set.
    Counts, shares, `mean`, `std` and the verdict are always of all trials.

    Attributes:
        indices: The number of each kept trial.
        inputs: What the sampler drew.
        coefficients: `(trials, terms, targets)`; NaN for a trial that failed.
        certificate: Each trial's certificate.
        verdict, reason: The alternative of the zero-one law that the trials show, and why.
        terms, targets: The names along the last axes of `coefficients`.
        blocks: With several formulas, the places of the terms and targets of each.
        seconds: The wall time of this call, with any compilation that it needed.
        resumed: How many trials came from a checkpoint.
        device: What the trials ran on.
        fallback: If they could not run as vector code on a CPU, the operation and the line why.
    """

    indices: np.ndarray
    inputs: PyTree
    coefficients: np.ndarray
    certificate: Certificate
    summary: Summary = eqx.field(repr=False)
    experiment: Experiment = eqx.field(repr=False)
    terms: tuple[str, ...] = eqx.field(static=True)
    targets: tuple[str, ...] = eqx.field(static=True)
    blocks: Blocks = eqx.field(static=True, repr=False)
    seconds: float = eqx.field(static=True)
    resumed: int = eqx.field(static=True)
    device: str = eqx.field(static=True)
    fallback: str = eqx.field(static=True, default="")

    @property
    def trials(self) -> int:
        """How many trials there were, kept or not."""
        return sum(self.counts.values())

    @property
    def status(self) -> np.ndarray:
        """The worst `Status` among each trial's targets."""
        return np.asarray(trial_status(self.certificate))

    @property
    def certified(self) -> np.ndarray:
        """The trials in which every equation is certified."""
        return self.status == Status.CERTIFIED

    @property
    def failed(self) -> np.ndarray:
        """The trials that blew up or could not be computed. No share counts them."""
        return self.status == Status.INVALID

    @property
    def counts(self) -> dict[str, int]:
        """The number of trials with each status, by name."""
        return {str(status): int(self.summary.counts[status]) for status in RECOVERED}

    @property
    def certified_share(self) -> float:
        """The share of certified trials among those that did not fail."""
        ran = self.summary.ran
        return self.counts["certified"] / ran if ran else math.nan

    @property
    def mean(self) -> np.ndarray:
        """Of each coefficient, over the trials that did not fail."""
        return np.where(self.summary.ran, self.summary.mean, math.nan)

    @property
    def std(self) -> np.ndarray:
        """Of each coefficient, over the trials that did not fail."""
        return np.sqrt(self.summary.squares / (self.summary.ran or math.nan))

    @property
    def best_input(self) -> PyTree:
        """That of the trial with the best status, and among those the smallest error bounds."""
        return rows_of(self.inputs, int(best_first(self.certificate)[0]))

    @property
    def worst_input(self) -> PyTree:
        """That of the trial with the worst status, and among those the largest error bounds."""
        return rows_of(self.inputs, int(best_first(self.certificate)[-1]))

    def confidence_interval(self, level: float = 0.95) -> tuple[float, float]:
        """Returns the exact (Clopper–Pearson) interval for `certified_share` at this `level`."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, not {level!r}.")
        hits, tail = self.counts["certified"], (1 - level) / 2
        misses = self.summary.ran - hits
        low = betaincinv(hits, misses + 1, tail) if hits else 0.0
        return float(low), float(betaincinv(hits + 1, misses, 1 - tail) if misses else 1.0)

    def diagnose(self, input: PyTree) -> Diagnosis:
        """Returns the `Diagnosis` of one `input`, which is run without noise."""
        status = np.max(recover(run_once(self.experiment, input)).certificate.status)
        if status == Status.NOT_IDENTIFIABLE:
            lucky = self.verdict == Verdict.ALMOST_EVERY_INPUT
            return Diagnosis.UNLUCKY if lucky else Diagnosis(self.verdict.value)
        others = {Status.CERTIFIED: Diagnosis.IDENTIFIES, Status.MISFIT: Diagnosis.MISFIT}
        return others.get(Status(int(status)), Diagnosis.FAILED)

    def to_dataframe(self) -> "pd.DataFrame":
        """Returns a pandas DataFrame with a row for each kept trial, indexed by its number."""
        import pandas as pd

        count, certificate = len(self.indices), self.certificate
        columns = {
            "status": pd.Categorical.from_codes(self.status, list(map(str, RECOVERED))),
            "rank": certificate.rank,
            "condition": certificate.condition,
            "residual": np.reshape(certificate.residual, (count, -1)).max(axis=1),
        }
        for name, leaf in self._named_inputs().items():
            if leaf[0].size <= _MOST_INPUT_COLUMNS:
                for index in np.ndindex(leaf.shape[1:]):
                    columns[name + "".join(f"[{k}]" for k in index)] = leaf[(slice(None), *index)]
        # Each header starts with a word of jid's, so no spreadsheet takes a term for a formula.
        # A list, because a dictionary may hold one term twice.
        headers, values = list(columns), list(columns.values())
        blocks = self.blocks or [(range(len(self.terms)), range(len(self.targets)))]
        pairs = [pair for block in blocks for pair in itertools.product(*block)]
        for kind, array in (
            ("coefficient", self.coefficients),
            ("bound", certificate.error_bounds),
        ):
            headers += [f"{kind}[{self.targets[j]} ~ {self.terms[i]}]" for i, j in pairs]
            values += [np.reshape(array, (count, len(self.terms), -1))[:, i, j] for i, j in pairs]
        table = pd.DataFrame(dict(enumerate(values)), index=pd.Index(self.indices, name="trial"))
        return table.set_axis(headers, axis=1)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the kept trials and the summaries to `path`, an `.npz` file, atomically."""
        arrays = {
            "format": FORMAT,
            "terms": self.terms,
            "targets": self.targets,
            "indices": self.indices,
            "coefficients": self.coefficients,
            **vars(self.certificate),
            **self._named_inputs(),
            "statuses": list(self.counts),
            "counts": list(self.counts.values()),
            "mean": self.mean,
            "std": self.std,
            "verdict": str(self.verdict),
        }
        write_arrays(path, arrays)

    def _named_inputs(self) -> dict[str, np.ndarray]:
        return {
            f"input{jax.tree_util.keystr(path)}": np.asarray(key_data(x))
            for path, x in jax.tree.leaves_with_path(self.inputs)
        }

    def __str__(self) -> str:
        low, high = self.confidence_interval()
        low, high = math.floor(1e4 * low) / 100, math.ceil(1e4 * high) / 100
        certified, summary = self.counts["certified"], self.summary
        others = [
            f"{count:,} {'failed' if name == 'invalid' else name}"
            for name, count in self.counts.items()
            if count and name != "certified"
        ]
        lines = [
            f"Verdict: {self.verdict}. {self.reason}",
            f"Certified: {certified:,} of {summary.ran:,} trials "
            f"(95 % interval {low:.2f} % to {high:.2f} %)"
            + "".join(f"; {other}" for other in others),
        ]
        if certified:
            lines.append(f"Largest error bound: {summary.bounds}")
        if summary.ran:
            lines.append(f"Condition number: {summary.conditions}")
        speed = (self.trials - self.resumed) / self.seconds
        lines.append(f"Speed: {speed:,.{0 if speed >= 10 else 2}f} trials/s on {self.device}")
        if self.fallback:
            lines.append(f"XLA ran the trials, which is slower. {self.fallback}")
        return "\n".join(lines)
