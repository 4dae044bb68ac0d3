"""`estimate`: a mechanism's unknowns from data, by maximum likelihood and with no guess."""

import functools
from collections.abc import Mapping, Sequence

from jax import Array

from jid.io.read import as_runs
from jid.models.estimate import Estimate
from jid.models.mechanism import Mechanism
from jid.models.summary import EstimateSummary
from jid.shooting.problem import ByRun, Limits, Problem
from jid.shooting.resistance import resistant_fit
from jid.shooting.rivals import from_anywhere, on_host
from jid.shooting.track import whole_runs
from jid.solver.noise import NoiseOption

MAX_UNKNOWNS = 500


def estimate(
    model: Mechanism,
    data: object,
    *,
    known: Mapping[str, ByRun] | None = None,
    guess: Mapping[str, ByRun] | None = None,
    limits: Limits | None = None,
    per_run: Sequence[str] = (),
    noise: NoiseOption = None,
    start_time: ByRun | None = None,
    time: str | None = None,
    dt: float | None = None,
    key: Array | None = None,
) -> Estimate:
    """Find the parameters and starts that make the data likeliest, and certify them.

    The search runs on the host, from many random starts at once, so it needs no guess.

    Args:
        model: A `Mechanism`.
        data, time, dt: As in `identify`: one run or a list, with each sensor and input by name.
        known: The values that are not to be estimated. A list gives one for each run.
        guess: Values near which to search, in the same form.
        limits: `(low, high)` for any unknown, with None for no limit.
        per_run: The parameters that differ between runs. Starts always do.
        noise: A standard deviation, a share such as "2%", "constant" or "proportional"; a name, for
            one unknown level that sensors share; or a dict of those by sensor or input. By default
            each sensor's residuals tell its kind and its size.
        start_time: When the starts hold, if not at a run's first row; or a list by run.
        key: A JAX random key for the starts; a fixed one by default.

    Returns:
        An `Estimate`. If no start gives a run that stays finite, it raises a `RuntimeError`.

    Example:
        >>> t = np.linspace(0.0, 4.0, 60)
        >>> x = 3 * t * np.exp(-t) + 0.01 * np.random.default_rng(0).normal(size=60)
        >>> model = jid.Mechanism(["dt(x) = y - k*x", "dt(y) = -k*y"], observe=["x"])
        >>> fit = jid.estimate(model, jid.Samples({"t": t}, {"x": x}), known={"x(0)": 0})
        >>> str(fit.status), round(fit.values["k"], 1), round(fit.values["y(0)"], 1)
        ('certified', 1.0, 3.0)
    """
    if not isinstance(model, Mechanism):
        raise TypeError("estimate needs a jid.Mechanism; for a formula with ~, use jid.identify.")
    with on_host("estimate", key) as random:
        field = model.field
        runs = whole_runs(as_runs(data, [*field.sensors, *field.inputs], time, dt), field)
        problem = Problem.of(
            field,
            runs,
            known=known,
            guess=guess,
            limits=limits,
            per_run=per_run,
            noise=noise,
            start_time=start_time,
        )
        if not problem.names:
            raise ValueError("Everything is known, so there is nothing to estimate.")
        if (count := len(problem.names)) > MAX_UNKNOWNS:
            raise ValueError(f"A fit may have {MAX_UNKNOWNS} unknowns at most, not {count}.")
        optimum = resistant_fit(problem, functools.partial(from_anywhere, random=random))
        return Estimate(model, EstimateSummary.of(optimum), optimum)
