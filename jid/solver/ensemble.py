"""`Ensemble`: several plausible versions of one experiment."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jid.solver.experiment import Experiment
from jid.solver.system import LinearSystem


class Ensemble(eqx.Module):
    """Plausible versions of one experiment, which `design` averages over.

    Called as an experiment, it runs the first. `Model.ensemble` makes one from a fit.

    Args:
        members: Experiments that differ only in their arrays, such as `ODEExperiment`s of one field
            with different `args`.
    """

    members: tuple[Experiment, ...]

    __hash__ = object.__hash__

    def __init__(self, members: Sequence[Experiment]) -> None:
        self.members = tuple(members)
        codes = [eqx.filter(member, eqx.is_array, inverse=True) for member in self.members]
        if not codes or not all(map(callable, self.members)) or not eqx.tree_equal(*codes):
            raise ValueError(
                "An Ensemble needs experiments that differ only in their arrays, such as "
                "ODEExperiments of one field and setup with different args."
            )

    def __call__(self, input: PyTree) -> LinearSystem:
        return self.members[0](input)


def batched(members: Sequence[Experiment], like: Experiment) -> Experiment:
    """One experiment with the settings of `like`, whose arrays run over the members."""
    arrays = [jax.tree.leaves(eqx.filter(member, eqx.is_array)) for member in members]
    template, code = eqx.partition(like, eqx.is_array)
    stacked = [jnp.stack(leaves) for leaves in zip(*arrays, strict=True)]
    return eqx.combine(jax.tree.unflatten(jax.tree.structure(template), stacked), code)
