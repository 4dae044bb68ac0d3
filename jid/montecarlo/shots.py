"""`fewest_shots`: how many random experiments it takes to identify a system."""

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jid.montecarlo.inputs import Inputs
from jid.montecarlo.samplers import Sampler
from jid.ode.experiment import more_accurate
from jid.runtime.arrays import require_key, require_x64, whole_number
from jid.runtime.batches import rows_of
from jid.solver.experiment import Experiment, run_each
from jid.solver.gap import has_gap
from jid.solver.recover import rank_of
from jid.solver.system import LinearSystem, joined

_MOST_ATTEMPTS = 16


class Shots(eqx.Module):
    """The result of `fewest_shots`.

    Attributes:
        count: The fewest shots that identify the system, or None if none was found to.
        ranks: The rank after one shot, two shots, and so on.
        needed: The rank that identifies the system.
        stalled: Whether the rank stopped at an exact dependency, which no further shot removes.
    """

    count: int | None
    ranks: tuple[int, ...]
    needed: int
    stalled: bool

    def __str__(self) -> str:
        ranks = f"rank {', '.join(map(str, self.ranks))} of {self.needed}"
        if self.count is not None:
            return f"{self.count} random shot(s) identify the system ({ranks})."
        if self.stalled:
            return f"No number of shots identifies the system ({ranks}): drop a dependent term."
        return f"{len(self.ranks)} shots do not identify the system ({ranks}); more may."


def fewest_shots(
    experiment: Experiment,
    sampler: Sampler | PyTree[Sampler],
    *,
    key: Array,
    max_shots: int = 32,
    trials: int = 5,
) -> Shots:
    """Find how many random runs of an experiment, or shots, it takes to identify a system.

    Ever more shots are stacked until the rank is full, or stops growing. Failed ones are redrawn.

    Args:
        experiment, sampler: As in `monte_carlo`.
        key: A JAX random key.
        max_shots: Where the search ends.
        trials: The rank for each count is the median over this many independent sets of shots.

    Returns:
        `Shots`, whose `count` is the answer, or None. Print it for a report.
    """
    require_x64()
    require_key(key)
    max_shots = whole_number(max_shots, "max_shots", 1, 4_096)
    trials = whole_number(trials, "trials", 1, 1_000)
    source = _Source(experiment, sampler, key, trials)
    ranks: list[int] = []
    for count in range(1, max_shots + 1):
        # Each count has its own shape, so these few systems are solved in NumPy, with no compiling.
        stacks = list(map(joined, source.sets(count)))
        found, spectra = map(np.stack, zip(*map(rank_of, stacks), strict=True))
        spare, needed = int(bool(stacks[0].homogeneous)), stacks[0].full_rank
        ranks.append(min(int(np.quantile(found, 0.5, method="higher")), needed))
        if ranks[-1] == needed:
            return Shots(count, tuple(ranks), needed, stalled=False)
        exact = has_gap(spectra, found, spare).mean() > 0.5
        if exact and count > 1 and ranks[-1] <= ranks[-2]:
            finer, options = more_accurate(experiment), {"max_shots": max_shots, "trials": trials}
            if not finer or fewest_shots(finer, sampler, key=key, **options).stalled:
                return Shots(None, tuple(ranks), needed, stalled=True)
            break
    return Shots(None, tuple(ranks), needed, stalled=False)


class _Source:
    """Valid shots, simulated as they are needed."""

    def __init__(self, experiment: Experiment, sampler: PyTree, key: Array, trials: int) -> None:
        self.experiment, self.sampler, self.key, self.trials = experiment, sampler, key, trials
        self.shots: list[LinearSystem] = []
        self.rounds = 0

    def sets(self, count: int) -> list[list[LinearSystem]]:
        """So many shots for each trial."""
        while len(self.shots) < count * self.trials:
            if self.rounds >= _MOST_ATTEMPTS * count:
                raise RuntimeError(
                    "Nearly every shot fails: narrow the sampler, or shorten the run."
                )
            key = jax.random.fold_in(self.key, self.rounds)
            inputs = Inputs(self.sampler, key).at(np.arange(self.trials))[0]
            systems = jax.device_get(run_each(self.experiment, inputs))
            self.shots += [rows_of(systems, int(lane)) for lane in np.flatnonzero(systems.valid)]
            self.rounds += 1
        return [self.shots[trial :: self.trials][:count] for trial in range(self.trials)]
