"""Whether a law that holds at each sample explains the readings that look wild in their series.

A standard among blanks, or the response to a pulse, stands out from its neighbours but not from the
law.
"""

from collections.abc import Sequence

import numpy as np

from jid.formula.expression import Derivative, Functions, Name, evaluate, shift_of
from jid.formula.orders import derivatives_in
from jid.models.equation import Equation
from jid.models.fit import Fit
from jid.runtime.arrays import EPS, rms
from jid.samples.outliers import wild_level
from jid.samples.samples import Samples


def explains_all(
    fit: Fit,
    runs: Sequence[Samples],
    tame_fit: Fit,
    tame_runs: Sequence[Samples],
    functions: Functions,
) -> bool:
    """Whether it misses no reading by more than the noise that a fit without the suspects shows."""
    parts = [part for equation in fit.equations for part in equation.expressions]
    if derivatives_in(parts) or len(runs[0].shape) > 1:
        return False
    for equation, tame in zip(fit.equations, tame_fit.equations, strict=True):
        misses, targets = _misses(equation, functions, runs)
        noise = _misses(tame, functions, tame_runs)[0]
        if not len(misses) or (spare := len(noise) - len(tame.terms)) < 1:
            return False
        allowed = wild_level(spare, len(misses)) * rms(noise) * np.sqrt(len(noise) / spare)
        if not abs(misses).max() <= allowed + np.sqrt(EPS) * rms(targets):
            return False
    return True


def _misses(equation: Equation, functions: Functions, runs: Sequence[Samples]) -> np.ndarray:
    """And the targets, at each sample that has all its readings."""
    columns = np.hstack([_columns(equation, functions, run) for run in runs])
    targets, *terms = columns[:, np.isfinite(columns).all(axis=0)]
    return np.array([targets - equation.coefficients @ np.array(terms), targets])


def _columns(equation: Equation, functions: Functions, run: Samples) -> np.ndarray:
    times = np.asarray(run.coordinates[0], float)

    def read(leaf: Name | Derivative) -> np.ndarray:
        assert isinstance(leaf, Name)
        name, _, by = shift_of(leaf.name)
        values = np.broadcast_to(np.asarray(run.variables.get(name, times), float), times.shape)
        return np.interp(times + by, times, values, np.nan, np.nan)

    with np.errstate(all="ignore"):
        found = [evaluate(part, read, functions, np) for part in equation.expressions]
    return np.array([np.broadcast_to(each, times.shape) for each in found])
