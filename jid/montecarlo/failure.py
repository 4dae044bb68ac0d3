"""Why a trial failed, in words."""

import numpy as np
from jaxtyping import PyTree

from jid.integrate.lobatto import STEPS
from jid.montecarlo.attempt import run_traced
from jid.ode.experiment import ODEExperiment, survey
from jid.solver.experiment import Experiment

_NAMED = 3


def cause_of_failure(experiment: Experiment, input: PyTree) -> str:
    """A sentence that goes on from "In the first, "."""
    if isinstance(experiment, ODEExperiment) and (cause := _of_the_run(experiment, input)):
        return cause
    system = run_traced(experiment, input)
    columns = np.column_stack([system.G, system.b])
    names = [*system.terms, *system.targets]
    spoilt = [name for name, x in zip(names, columns.T, strict=False) if not np.isfinite(x).all()]
    if spoilt:
        listed = ", ".join(name[:40] for name in spoilt[:_NAMED])
        if len(spoilt) > _NAMED:
            listed += ", …"
        return f"the values of {listed} are not finite, as when a term leaves its domain."
    return "the experiment marks its system as invalid, or gives it an error that is not finite."


def _of_the_run(experiment: ODEExperiment, input: PyTree) -> str:
    flow, start = experiment.flow(input), experiment.span[0]
    if not np.isfinite(flow.velocity(start, flow.start)).all():
        return "the field is not finite at the initial state."
    last, _ = survey(experiment, input, experiment.scheme.rtol)
    if not last.failed:
        return ""
    if last.attempts < experiment.max_steps // STEPS:
        return (
            f"the run cannot pass t = {last.t:.4g}, where its largest state is "
            f"{abs(last.y).max():.2g}. It blows up, leaves the field's domain, or sticks at a jump."
        )
    return (
        f"max_steps={experiment.max_steps:,} reach only t = {last.t:.4g}. Raise that or rtol or, "
        "if the field is stiff, try solver=diffrax.Kvaerno5(). If a state sticks at a jump, as "
        "under dry friction, put a steep tanh in the jump's place."
    )
