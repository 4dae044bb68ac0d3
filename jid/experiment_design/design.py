"""`design`: search for the input that identifies a system best."""

from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from jax import Array
from jaxtyping import PyTree

from jid.experiment_design.criteria import CRITERIA, Criterion
from jid.experiment_design.objective import Objective, Reference, reference_of
from jid.experiment_design.projections import Projection
from jid.experiment_design.result import Design
from jid.experiment_design.search import (
    Iterates,
    Search,
    default_optimizer,
    mean_over_members,
    usable,
)
from jid.montecarlo.noise import checked_noise
from jid.montecarlo.planning import with_samples
from jid.montecarlo.verdict import Verdict, status_counts, verdict_of
from jid.ode.experiment import ODEExperiment, wavenumber_of
from jid.runtime.arrays import (
    changed,
    is_traced,
    is_vector,
    real_array,
    require_finite,
    require_key,
    require_x64,
    whole_number,
)
from jid.runtime.compiling import fast_compile_jit
from jid.runtime.devices import Devices, worker_pool
from jid.runtime.progress import progress_bar
from jid.solver.certificate import Certificate
from jid.solver.ensemble import Ensemble, batched
from jid.solver.experiment import Experiment
from jid.solver.recover import recover
from jid.solver.system import LinearSystem, require_system

# How many other starts are certified for a verdict, if the best input is not.
_OTHER_STARTS = 8
_SEARCH_RTOL = 1e-7


def design(
    experiment: Experiment,
    start: PyTree,
    *,
    project: Projection | None = None,
    key: Array,
    criterion: str | Criterion = "error",
    noise: Any = None,
    terms: Sequence[str] | None = None,
    limits: Mapping[str, tuple[float, float]] | None = None,
    shots: int | None = None,
    given: LinearSystem | None = None,
    optimizer: optax.GradientTransformation | None = None,
    starts: int = 8,
    steps: int = 60,
    devices: Sequence[Any] | None = None,
    progress: bool | None = None,
) -> Design:
    """Find an input that determines the coefficients as well as the constraints allow.

    This serves the linear fit of any experiment. For `refine` or `estimate`, use `design_run`.

    Args:
        experiment: A differentiable function from an input to a `LinearSystem`, or an `Ensemble`.
        start: An input, which may be degenerate. The other starts are drawn around it.
        project: Maps any input onto an allowed one, such as `jid.limit_rms(0.3)`.
        key: A JAX random key for the other starts.
        criterion: "error", "D", "A", "E", "condition", or a function of a system to minimise.
        noise: For "error": the measurement noise, as in `monte_carlo`.
        terms: For "error": the terms whose coefficients matter; all by default.
        limits: `(lower, upper)` for any state or variable by name, along the whole run.
        shots: Design this many experiments together; the input gains a first axis.
        given: The system of the data in hand, from `assemble`, which the design adds to.
        optimizer: Any optax optimiser. Its steps are in units of the size of the allowed set.
        starts, steps: How many inputs are improved side by side, and for how many steps.
        devices: Where the starts run; by default on all devices of all hosts.
        progress: Whether to draw a progress bar; by default, in a terminal only.

    Returns:
        A `Design`, with the best `input` and its certificate. Print it for a report.

    Example:
        >>> def experiment(points):  # Where to measure a straight line
        ...     return jid.LinearSystem(jnp.vander(points, 2), 3 * points + 1)
        >>> allowed = jid.limit_box(-1.0, 1.0)
        >>> best = jid.design(experiment, np.zeros(2), project=allowed, key=jax.random.key(0))
        >>> np.sort(best.input).round(1).tolist()
        [-1.0, 1.0]
    """
    require_x64()
    require_key(key)
    if not callable(experiment) or not callable(project or experiment):
        raise TypeError(
            "experiment and project must be functions of an input. For a model and the limits of "
            "a rig, use jid.design_run."
        )
    if is_traced((experiment, start, key)):
        raise TypeError("design drives its own loop; under jit, differentiate jid.log_phi.")
    if given is not None:
        require_system(given, "given")
        if not all(readings.same_rows for readings in given.readings):
            given = given.with_readings(())
    starts = whole_number(starts, "starts", 1, 65_536)
    steps = whole_number(steps, "steps", 0, 1_000_000)
    shots = None if shots is None else whole_number(shots, "shots", 1, 1_024)
    start = jax.tree.map(_checked_leaf, start, is_leaf=is_vector)
    template = start if shots is None else jax.tree.map(lambda x: np.stack([x] * shots), start)

    members = experiment.members if isinstance(experiment, Ensemble) else (experiment,)
    nominal = searched = members[0]
    own_criterion = _criterion(criterion, noise, terms)
    if isinstance(nominal, ODEExperiment):
        searched = for_search(nominal, start, measured=own_criterion is None or bool(limits))
    objective = Objective(
        members=batched(members, searched),
        template=template,
        project=project or _unconstrained,
        criterion=own_criterion,
        noise=None if noise is None else checked_noise(noise),
        given=given,
        limits={name: _checked_limit(name, ends) for name, ends in (limits or {}).items()},
        shots=shots,
    )
    layout, blank = eqx.filter_eval_shape(_layout, objective, searched)
    if layout.homogeneous and own_criterion is None:
        raise ValueError("To design for '0 ~ …', make one of its terms the target.")
    blank, chosen = jax.tree.map(lambda leaf: np.ones(leaf.shape), blank), _chosen(layout, terms)

    leaves = jax.tree.leaves(template)
    sizes = np.concatenate([np.full(x.size, np.sqrt(np.mean(x**2)) or 1.0) for x in leaves])
    seed = np.asarray(jax.random.key_data(key)).ravel()
    search = Search(
        objective,
        np.concatenate([leaf.ravel() for leaf in leaves]),
        sizes,
        seed,
        Devices.chosen(devices),
    )
    with progress_bar("Design", steps, progress) as report, worker_pool(1) as pool:
        # Certifying the start now compiles the final check while the search runs.
        pool.submit(_certificate, objective, nominal, search.start)
        optimizer = optimizer or default_optimizer(steps)
        iterates = search.run(optimizer, starts, steps, blank, chosen, report)
    return _conclude(objective, nominal, iterates)


def for_search(experiment: ODEExperiment, start: PyTree, measured: bool) -> ODEExperiment:
    """Tuned for many rough gradients; with samples if it is to be `measured`."""
    if measured and experiment.samples is None:
        experiment = with_samples(experiment, wavenumber_of(experiment, start))
    rtol = max(experiment.scheme.rtol, _SEARCH_RTOL)
    return changed(experiment, scheme=changed(experiment.scheme, rtol=rtol))


def _conclude(objective: Objective, nominal: Experiment, iterates: Iterates) -> Design:
    scores = iterates.scores
    values = np.asarray(scores.value)
    if objective.criterion is None:
        # The weights of the coefficients moved during the search, so all is scored by the last.
        with np.errstate(all="ignore"):
            values = (
                np.log(np.sum(iterates.reference.importance * scores.variance, axis=(-2, -1))) / 2
            )
    if not usable(scores).any():
        raise RuntimeError("Every start blew up: begin from a gentler input, or constrain it more.")
    allowed = usable(scores) & np.all((scores.excess <= 0) | ~scores.valid, axis=-1)
    if not allowed.any():
        raise RuntimeError("No input was found that keeps within limits; start from one that does.")
    history = np.where(allowed, mean_over_members(values, scores), np.nan)
    ranking = np.where(allowed, np.minimum(history, np.finfo(float).max), np.inf)
    best = np.unravel_index(ranking.argmin(), history.shape)

    def certificate_of(vector: np.ndarray) -> Certificate:
        return jax.device_get(_certificate(objective, nominal, vector))

    certificate = certificate_of(iterates.vectors[best])
    verdict, reason = Verdict.ALMOST_EVERY_INPUT, "It identifies the system."
    if not certificate.certified.all():
        others = map(certificate_of, iterates.vectors[0, 1 : _OTHER_STARTS + 1])
        verdict, reason = verdict_of(
            status_counts(jax.tree.map(lambda *x: np.stack(x), certificate, *others), False)
        )
    variance = np.asarray(scores.variance[best])[scores.valid[best]].mean(axis=0)
    stated = objective.noise is not None
    return Design(
        input=objective.input(iterates.vectors[best]),
        certificate=certificate,
        value=float(history[best]),
        history=history,
        predicted_error=np.sqrt(variance).reshape(certificate.error_bounds.shape)
        if stated
        else None,
        dropped=int(np.sum(~usable(scores)[0])),
        chaotic=iterates.chaotic,
        conclusion=(verdict, reason),
    )


@fast_compile_jit
def _certificate(objective: Objective, experiment: Experiment, vector: Any) -> Certificate:
    system = objective.system(experiment, objective.input(vector))
    return recover(objective.with_given(system)).certificate


def _layout(objective: Objective, experiment: Experiment) -> tuple[LinearSystem, Reference]:
    system = objective.with_given(objective.system(experiment, objective.template))
    return system.with_readings(()), reference_of(system)


def _unconstrained(input: PyTree) -> PyTree:
    return input


def _criterion(criterion: str | Criterion, noise: Any, terms: Any) -> Criterion | None:
    if criterion == "error":
        return None
    if noise is not None or terms is not None:
        raise ValueError('noise and terms belong to the criterion "error".')
    if not callable(criterion) and criterion not in CRITERIA:
        raise ValueError(f"criterion must be a function, or one of error, {', '.join(CRITERIA)}.")
    return criterion if callable(criterion) else CRITERIA[criterion]


def _chosen(layout: LinearSystem, terms: Sequence[str] | None) -> np.ndarray:
    names = [term.replace(" ", "") for term in layout.terms]
    wanted = names if terms is None else [str(term).replace(" ", "") for term in terms]
    if isinstance(terms, str) or not wanted or not set(wanted) <= set(names):
        raise ValueError(f"terms must be a list of some of {', '.join(layout.terms)}.")
    return np.isin(names, wanted)[:, None]


def _checked_leaf(leaf: Any) -> np.ndarray:
    array = real_array(leaf, "start")
    require_finite(array, "start")
    return np.asarray(array, dtype=float)


def _checked_limit(name: str, ends: Any) -> Array:
    array = real_array(ends, f"The limits of {name!r}")
    if array.shape != (2,) or not array[0] < array[1]:
        raise ValueError(f"The limits of {name!r} must be (lower, upper), in that order.")
    return array
