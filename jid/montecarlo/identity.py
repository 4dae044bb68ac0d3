"""How a checkpoint's study is told from another, on any machine and under any version.

Settings and inputs must be the same everywhere. The traced program is the sharpest test, but its
text changes with JAX, jid and the machine. Elsewhere, some finished trials run again, and must
agree as far as rounding lets them: a chaotic trajectory does not repeat, but its equation does.
"""

import hashlib
import platform
import re
from collections.abc import Sequence
from pathlib import Path

import equinox as eqx
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jid.montecarlo.attempt import run_traced
from jid.montecarlo.results import Results
from jid.montecarlo.trials import Trials
from jid.montecarlo.verdict import trial_status
from jid.ode.experiment import ODEExperiment
from jid.runtime.arrays import golden_fractions, key_data
from jid.runtime.batches import rows_of
from jid.runtime.programs import Program
from jid.solver.experiment import Experiment
from jid.solver.noise import PROPORTIONAL, Noise

Identity = dict[str, np.ndarray]

_COMPARED_TRIALS = 8
# Another device rounds otherwise, and another version may take other steps.
_ALIKE, _NUDGE = 1e-6, 1e-9
# The share of its bound that an error seldom passes.
_USED = 1 / 3


def identity_of(runner: Trials, count: int, keep: int | None) -> Identity:
    inputs, layout, attempt = runner.inputs, runner.layout, runner.attempts[0]
    keyed = rows_of(runner.pilot, slice(_COMPARED_TRIALS))
    noise = jax.tree.map(_setting, attempt.noise, is_leaf=lambda node: isinstance(node, Noise))
    key = np.ravel(jax.random.key_data(inputs.key)).tolist()
    settings = (key, count, keep, attempt.method, noise)
    calls = (lambda draw: draw(0), inputs), (run_traced, attempt.experiment, rows_of(keyed[0], 0))
    traces = [eqx.filter_make_jaxpr(function)(*arguments)[0] for function, *arguments in calls]
    return {
        "settings": np.asarray(repr((*settings, layout.terms, layout.targets, *layout.blocks))),
        "versions": np.asarray(f"{_versions()} {platform.node()} {runner.devices.name}"),
        "program": np.asarray(_digest(traces, (attempt.experiment, inputs.sampler))),
        "sample": _numbers(keyed[0] if noise is None else keyed),
        "problem": _numbers(_problem(attempt.experiment, keyed[0])),
    }


def _setting(noise: Noise) -> object:
    size = np.asarray(noise.size).tolist()
    return (PROPORTIONAL, size) if noise.proportional else size


def differences(current: Identity, saved: Identity, state: Results, runner: Trials) -> str:
    """What tells the `saved` study from this one, if anything does."""
    if saved["settings"] != current["settings"]:
        return "key, trials, terms or options"
    # Format 1 has no problem, and its sample goes on with some results.
    pairs = [
        (saved["sample"][: len(current["sample"])], current["sample"]),
        (saved.get("problem", current["problem"]), current["problem"]),
    ]
    same = all(a.shape == b.shape and np.allclose(a, b, _ALIKE, 0, True) for a, b in pairs)
    if same and saved["versions"] == current["versions"]:
        same = saved["program"] == current["program"]
    else:
        same = same and _repeats(state, runner)
    return "" if same else "inputs or experiment"


def _problem(experiment: Experiment, inputs: PyTree) -> PyTree:
    """An ODE's span and options, and its field near each start."""
    if not isinstance(experiment, ODEExperiment):
        return [np.zeros(0)]
    span = experiment.span

    def rates(input: PyTree, fraction: ArrayLike) -> tuple[Array, Array]:
        flow = experiment.flow(input)
        near = flow.start + (1 + abs(flow.start)) * golden_fractions(1 + np.arange(len(flow.start)))
        return flow.start, flow.velocity(span[0] + fraction * jnp.ptp(span), near)

    found = jax.jit(jax.vmap(rates))(inputs, golden_fractions(np.arange(_COMPARED_TRIALS)))
    return span, experiment.scheme.rtol, experiment.samples or 0, found


def _repeats(state: Results, runner: Trials) -> bool:
    """Whether most of a few saved trials come out as they did."""
    rows = np.argsort(trial_status(state.trials.certificate), kind="stable")[:_COMPARED_TRIALS]
    old, attempt = rows_of(state.trials, rows), runner.attempts[-1]
    inputs, seeds = runner.drawn(state.indices[rows])
    moved = jax.tree.map(lambda x: x * (1 + _NUDGE) if eqx.is_inexact_array(x) else x, inputs)
    new, nudged = (runner.outcomes(attempt, (drawn, seeds)).recovery for drawn in (inputs, moved))
    bounds = _USED * (old.certificate.error_bounds + new.certificate.error_bounds)
    apart = (abs(old.coefficients - new.coefficients) > bounds).reshape(len(rows), -1).any(axis=1)
    # Under samples, the spectrum also depends on the tests and weights that this version chooses.
    system = eqx.filter_eval_shape(run_traced, attempt.experiment, rows_of(inputs, 0))
    if not system.readings:
        before, now, near = (run.certificate.singular_values[:, 0] for run in (old, new, nudged))
        steady = np.allclose(near, now, _ALIKE / 10)
        apart |= steady & ~np.isclose(before, now, _ALIKE)
        apart |= trial_status(old.certificate) != trial_status(new.certificate)
    return bool(apart.mean() < 0.5)


def _numbers(tree: PyTree) -> np.ndarray:
    return np.concatenate(
        [np.ravel(key_data(leaf)).astype(float) for leaf in jax.tree.leaves(tree)]
    )


def _versions() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return f"{jax.__version__} {eqx.__version__} {digest}"


def _digest(functions: Sequence[jax.extend.core.ClosedJaxpr], arguments: PyTree) -> str:
    """Of some traced functions with their constants, and the arrays that they are called with."""
    digest = hashlib.sha256(re.sub("0x[0-9a-f]+", "", "".join(map(str, functions))).encode())
    constants = list(map(_constants, functions))
    for leaf in jax.tree.leaves((constants, eqx.filter(arguments, eqx.is_array))):
        digest.update(np.asarray(key_data(leaf)).tobytes())
    return digest.hexdigest()


def _constants(node: object) -> list[PyTree]:
    """The values in a traced function, however deep: its text leaves out those of arrays."""
    if isinstance(node, list | tuple):
        return list(map(_constants, node))
    if isinstance(node, Program):
        return _constants(node.jaxpr)
    if isinstance(node, jax.extend.core.Literal):
        return [node.val]
    inner = getattr(node, "jaxpr", node)
    if not isinstance(inner, jax.extend.core.Jaxpr):
        return []
    parts = [(*each.invars, *each.params.values()) for each in inner.eqns]
    return [getattr(node, "consts", []), _constants(parts)]
