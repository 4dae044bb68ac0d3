"""`estimate`: a mechanism's unknowns from data, by maximum likelihood and with no guess."""

import functools
from collections.abc import Mapping, Sequence

from jax import Array

from jid.io.options import ReadOptions
from jid.models.estimate import Estimate
from jid.models.mechanism import Mechanism
from jid.models.petab import PetabProblem
from jid.models.rerun import tables_of
from jid.models.summary import EstimateSummary
from jid.runtime.progress import progress_bar
from jid.shooting.conditions import ByRun, Conditions, PerRun, Stated, Steady, number
from jid.shooting.problem import Limits, Priors, Problem
from jid.shooting.resistance import resistant_fit
from jid.shooting.rivals import from_anywhere, is_wide, on_host
from jid.solver.noise import NoiseOption

MAX_UNKNOWNS, MAX_WITH_OWN, MAX_EFFORT = 500, 5_000, 1_000
_TICKS = 100


def estimate(
    model: Mechanism | PetabProblem,
    data: object = None,
    *,
    known: Mapping[str, Stated] | None = None,
    guess: Mapping[str, ByRun] | None = None,
    limits: Limits | None = None,
    priors: Priors | None = None,
    per_run: PerRun = (),
    noise: NoiseOption = None,
    doses: Mapping[str, str] | None = None,
    steady: Steady = None,
    start_time: ByRun | None = None,
    effort: float = 1.0,
    progress: bool | None = None,
    time: str | None = None,
    dt: float | None = None,
    run: str | Sequence[str] = (),
    key: Array | None = None,
) -> Estimate:
    """Find the parameters and starts that make the data likeliest, and certify them.

    The search runs on the host, from many random starts at once, so it needs no guess.

    Args:
        model: A `Mechanism`; or a problem from `read_petab`, which brings its own data.
        data, time, dt: As in `identify`: one run or a list, with each sensor and input by name.
            A run may have any number of rows. The time `inf` is that of a steady state.
        run: The column that says which run a row belongs to, if that is not plain.
        known: What is not to be estimated: a number, a column, or an expression such as "s/k",
            whose new names are estimated. A list gives one for each run.
        guess: Values near which to search. A list gives one for each run.
        limits: `(low, high)` for any unknown, with None for no limit. Positive limits that span a
            factor of 100 put it on a logarithmic scale.
        priors: For any unknown, text such as "lognormal(0, 0.5)", or a SciPy distribution.
        per_run: The parameters that differ between runs; starts always do. A dict gives each a
            group for every run, or the column that holds it.
        noise: A standard deviation, "2%", "constant", "proportional", "lognormal", "laplace",
            "counts", a column, a name that sensors share, or an expression of the reading `y`; or
            a dict of those by sensor. By default each sensor's residuals tell its kind and size.
        doses: For any state, the column of the amounts that are added to it, or an expression of
            that such as "F*AMT".
        steady: Each run starts at the steady state under these inputs. A list gives one for each.
        start_time: When the starts hold, if not at a run's first row; or a list by run.
        effort: How many times as long as usual the search may go on.
        progress: Whether to show it; by default for a long search, in a terminal.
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
    if not isinstance(model, Mechanism | PetabProblem):
        raise TypeError("estimate needs a jid.Mechanism; for a formula with ~, use jid.identify.")
    if not 0 < number(effort, "effort") <= MAX_EFFORT:
        raise ValueError(f"effort must be positive, and {MAX_EFFORT:,} at most, not {effort!r}.")
    with on_host("estimate", key) as random:
        if isinstance(model, PetabProblem):
            others = data, noise, doses, steady, start_time, time, dt, per_run or run or None
            if any(option is not None for option in others):
                raise ValueError("A PEtab problem has its own data, noise and conditions.")
            problem, model = model._problem(known, guess, limits, priors), model.model
        else:
            if data is None:
                raise TypeError("estimate needs data: jid.Samples, a DataFrame or a file's path.")
            tables = tables_of(
                data,
                model.field,
                columns_among(doses, known, noise, per_run),
                ReadOptions(time, dt, run=run),
                groups=columns_among(None, per_run),
            )
            conditions = Conditions(known, per_run, steady, doses, start_time)
            problem = Problem.of(
                model.field,
                tables,
                conditions,
                guess=guess,
                limits=limits,
                priors=priors,
                noise=noise,
            )
        _require_fittable(problem)
        if progress is None and not (is_wide(problem) or effort > 1):
            progress = False
        with progress_bar("Search", _TICKS, progress) as advance:
            shown = 0

            def heard(share: float) -> None:
                nonlocal shown
                advance(more := max(int(_TICKS * min(share, 1)) - shown, 0))
                shown += more

            search = functools.partial(from_anywhere, random=random, effort=effort, advance=heard)
            optimum = resistant_fit(problem, search)
            heard(1.0)
        return Estimate(model, EstimateSummary.of(optimum), optimum)


def columns_among(doses: object, *options: object) -> list[str]:
    """The texts that may name columns. In any option but the `doses`, a name must stand alone."""
    values = [
        x for each in options for x in (each.values() if isinstance(each, Mapping) else [each])
    ]
    texts = list(doses.values()) if isinstance(doses, Mapping) else []
    return [*texts, *(x for x in values if isinstance(x, str) and x.isidentifier())]


def _require_fittable(problem: Problem) -> None:
    problem.require_samples()
    if not problem.names:
        raise ValueError("Everything is known, so there is nothing to estimate.")
    if problem.unknowns.shared > MAX_UNKNOWNS or len(problem.names) > MAX_WITH_OWN:
        raise ValueError(
            f"A fit may have {MAX_UNKNOWNS} unknowns that runs share and {MAX_WITH_OWN:,} in all, "
            f"not {problem.unknowns.shared:,} and {len(problem.names):,}."
        )
