"""The steady run that keeps the limits best, and how far others must retreat towards it."""

import numpy as np

from jid.experiment_design.rig.problem import Problem
from jid.runtime.arrays import golden_fractions

_BISECTIONS, _STEADY_LEVELS = 9, 16


def kept_within(
    problem: Problem, vectors: np.ndarray, base: np.ndarray, members: np.ndarray, finer: int = 1
) -> np.ndarray:
    """Each vector, scaled towards the `base` until its run keeps the limits, if any does."""
    space, shares = problem.space, np.ones(len(vectors))
    good, bad = 0 * shares, shares.copy()
    for _ in range(_BISECTIONS):
        if not (active := good < 0.98 * bad).any():
            break
        tried = space.towards(base, vectors[active], shares[active])
        allowed = problem.judge(tried, members, finer).allowed
        good[active] = np.where(allowed, shares[active], good[active])
        bad[active] = np.where(allowed, bad[active], shares[active])
        shares = np.where(good > 0, np.sqrt(good * bad), bad / 4)
    return space.towards(base, vectors, np.where(good > 0, good, bad))


def steadiest(problem: Problem, member: np.ndarray) -> np.ndarray | None:
    """The steady inputs and the start nearest to the anchors that keep the limits best."""
    space, inputs = problem.space, len(problem.space.waveforms)
    numbers = np.outer(1 + np.arange(inputs + len(space.half)), np.arange(_STEADY_LEVELS))
    shares = np.where(golden_fractions(numbers) < 0.5, -1, 1) * np.linspace(0, 1, _STEADY_LEVELS)
    levels = [
        own.steady(own.anchor + 2 * own.half * share)
        for own, share in zip(space.waveforms, shares[:inputs], strict=True)
    ]
    vectors = space.within_limits(space.vectors(levels, shares[inputs:].T))
    judged = problem.judge(vectors, member)
    ran = np.isfinite(judged.values)
    return vectors[judged._replace(values=np.where(ran, 0, np.inf)).best] if ran.any() else None
