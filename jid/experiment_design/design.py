"""`design`: search for the input that identifies a system best."""

from collections.abc import Callable, Mapping, Sequence

import equinox as eqx
import jax
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from jid.experiment_design.criteria import require_criterion
from jid.experiment_design.limits import Limits
from jid.experiment_design.objective import ExperimentObjective
from jid.experiment_design.projections import Projection
from jid.experiment_design.result import MEDIAN_START, Design, conclusion_of, history_of
from jid.experiment_design.scoring import Reference, Scorer, Vector, reference_of
from jid.experiment_design.search import Search, checked_search
from jid.montecarlo.planning import with_samples
from jid.ode.experiment import ODEExperiment, wavenumber_of
from jid.runtime.arrays import changed, is_vector, real_array, require_finite, whole_number
from jid.runtime.batches import joined, rows_of
from jid.runtime.compiling import fast_compile_jit
from jid.runtime.devices import Devices, worker_pool
from jid.runtime.progress import progress_bar
from jid.shooting.conditions import Ends, checked_range
from jid.solver.certificate import Certificate
from jid.solver.ensemble import Ensemble, batched
from jid.solver.experiment import Experiment
from jid.solver.noise import Noise, NoiseOption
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
    criterion: str | Callable[[LinearSystem], Array] = "error",
    noise: NoiseOption = None,
    terms: Sequence[str] | None = None,
    limits: Mapping[str, Ends] | None = None,
    shots: int | None = None,
    given: LinearSystem | None = None,
    optimizer: optax.GradientTransformation | None = None,
    starts: int = 8,
    steps: int = 60,
    devices: Sequence[jax.Device] | None = None,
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
        noise: For "error": the measurement noise, such as 0.01, "2%" or a dict of those.
        terms: For "error": the terms whose coefficients matter; all by default.
        limits: `(lower, upper)` for any state or variable by name, along the whole run.
        shots: Design this many experiments together; the input gains a first axis.
        given: The system of the data in hand, from `assemble`, which the design adds to.
        optimizer: Any optax optimiser, in place of L-BFGS. It steps in units of the allowed set.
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
    starts, steps, random = checked_search(starts, steps, key)
    if not callable(experiment) or not callable(project or experiment):
        raise TypeError(
            "experiment and project must be functions of an input. For a model and the limits of "
            "a rig, use jid.design_run."
        )
    require_criterion(criterion)
    if criterion != "error" and (noise is not None or terms is not None):
        raise ValueError('noise and terms belong to the criterion "error".')
    if given is not None:
        require_system(given, "given")
        if not all(readings.same_rows for readings in given.readings):
            given = given.with_readings(())
    ranges = {n: checked_range(ends, f"The limits of {n}") for n, ends in (limits or {}).items()}
    shots = None if shots is None else whole_number(shots, "shots", 1, 1_024)
    start = jax.tree.map(_checked_leaf, start, is_leaf=is_vector)
    template = start if shots is None else jax.tree.map(lambda x: np.stack([x] * shots), start)

    members = experiment.members if isinstance(experiment, Ensemble) else (experiment,)
    nominal = searched = members[0]
    if isinstance(nominal, ODEExperiment):
        searched = for_search(nominal, start, measured=criterion == "error" or bool(limits))
    project, kinds = project or _unconstrained, _kinds(noise)
    scorer = Scorer(batched(members, searched), template, project, criterion, kinds, given, shots)
    reference = _blank_reference(scorer, searched, terms)
    objective = ExperimentObjective(
        scorer, Limits.of(ranges), reference, optimizer, Devices.chosen(devices), random
    )
    stages = len(objective.loose) + (1 if objective.firm else 0)
    steps = -(-steps // stages)
    with (
        progress_bar("Design", stages * steps, progress) as advance,
        worker_pool(1) as pool,
        np.errstate(all="ignore"),
    ):
        # Certifying the start now compiles the final check while the search runs.
        pool.submit(_certificate, scorer, nominal, objective.base)
        search = Search(steps, random, advance)
        explored = search.explore(objective, objective.first(starts))
        if np.isinf(explored.losses).all():
            raise RuntimeError(
                "Every start blew up: begin from a gentler input, or constrain it more."
            )
        search.settle(objective, explored)
        return _design_of(objective, nominal, chaotic=search.evolution is not None)


def for_search(experiment: ODEExperiment, start: PyTree, measured: bool) -> ODEExperiment:
    """Tuned for many rough gradients; with samples if it is to be `measured`."""
    if measured and experiment.samples is None:
        experiment = with_samples(experiment, wavenumber_of(experiment, start))
    rtol = max(experiment.scheme.rtol, _SEARCH_RTOL)
    return changed(experiment, scheme=changed(experiment.scheme, rtol=rtol))


def _design_of(objective: ExperimentObjective, nominal: Experiment, chaotic: bool) -> Design:
    """Each run of the search was a full one, so the design is the best of them all."""
    steps = [objective.judged(*batch) for batch in objective.seen]
    best, scorer = steps[0].best(*steps[1:]), objective.scorer
    if not best.allowed:
        raise RuntimeError(
            f"No input was found that keeps {objective.limits.unmet(best.excess[0])}. Start from "
            "one that does."
        )

    def certificate_of(vector: np.ndarray) -> Certificate:
        return jax.device_get(_certificate(scorer, nominal, vector))

    (vector,), (value,), _ = best
    vectors, scores = joined(objective.seen)
    score = rows_of(scores, int(np.argmax((vectors == vector).all(axis=1))))
    certificate, errors = certificate_of(vector), None
    kinds = jax.tree.leaves(scorer.noise, is_leaf=lambda node: isinstance(node, Noise))
    if kinds and all(kind.size is not None for kind in kinds):
        variance = score.variance[score.valid].mean(axis=0)
        errors = np.sqrt(variance).reshape(certificate.error_bounds.shape)
    # The error of a start that determines too little is only that of a ridge.
    first, usable = steps[0], steps[0].allowed & objective.seen[0][1].determined.any(axis=1)
    median = np.median(np.where(usable, first.values, np.inf))
    others = map(certificate_of, first.vectors[1 : _OTHER_STARTS + 1])
    return Design(
        input=scorer.input(vector),
        certificate=certificate,
        value=float(value),
        comparison={MEDIAN_START: float(np.exp(median - value))},
        history=history_of([np.where(step.allowed, step.values, np.nan) for step in steps]),
        predicted_error=errors,
        dropped=int(np.isinf(first.values).sum()),
        chaotic=chaotic,
        conclusion=conclusion_of(certificate, others),
    )


@fast_compile_jit
def _certificate(scorer: Scorer, experiment: Experiment, vector: Vector) -> Certificate:
    return recover(scorer.systems(experiment, vector)[1]).certificate


def _blank_reference(
    scorer: Scorer, experiment: Experiment, terms: Sequence[str] | None
) -> Reference:
    """Sizes of one, but no importance for the terms that do not matter."""

    def shapes(scorer: Scorer, experiment: Experiment) -> tuple[LinearSystem, Reference]:
        system = scorer.systems(experiment, ravel_pytree(scorer.template)[0])[1]
        return system.with_readings(()), reference_of(system)

    system, reference = eqx.filter_eval_shape(shapes, scorer, experiment)
    if system.homogeneous and scorer.criterion == "error":
        raise ValueError("To design for '0 ~ …', make one of its terms the target.")
    names = [term.replace(" ", "") for term in system.terms]
    wanted = names if terms is None else [str(term).replace(" ", "") for term in terms]
    if isinstance(terms, str) or not wanted or not set(wanted) <= set(names):
        raise ValueError(f"terms must be a list of some of {', '.join(system.terms)}.")
    spreads, importance = jax.tree.map(lambda leaf: np.ones(leaf.shape), reference)
    return Reference(spreads, importance * np.isin(names, wanted)[:, None])


def _kinds(noise: NoiseOption) -> Noise | dict[str, Noise] | None:
    if isinstance(noise, Mapping):
        return {name: Noise.of(written) for name, written in noise.items() if written is not None}
    return None if noise is None else Noise.of(noise)


def _unconstrained(input: PyTree) -> PyTree:
    return input


def _checked_leaf(leaf: object) -> np.ndarray:
    array = real_array(leaf, "start")
    require_finite(array, "start")
    return np.asarray(array, dtype=float)
