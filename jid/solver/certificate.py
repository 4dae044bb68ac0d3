"""What the solver says about its own answer."""

import enum

import equinox as eqx
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jid.runtime.arrays import NumArray, namespace
from jid.runtime.serialisation import exportable


class Status(enum.IntEnum):
    """The verdict on one equation. Arrays hold the integer. It prints as its name, and equals that.

    Attributes:
        CERTIFIED: The rank is full, and each true coefficient lies within its bound.
        NOT_IDENTIFIABLE: Some terms are dependent, and only the others have bounds; or the
            samples' noise swamps the equation.
        MISFIT: The dictionary cannot explain the target, so there are no bounds.
        INVALID: Something is not finite, or the simulation failed.
        SELECTED: The terms were pruned, and the data give no bounds that would hold if a dropped
            one were real. Only `identify` and `refine` give it.
    """

    CERTIFIED = 0
    NOT_IDENTIFIABLE = 1
    MISFIT = 2
    INVALID = 3
    SELECTED = 4

    def __str__(self) -> str:
        return self.name.lower()

    def __eq__(self, other: object) -> bool:
        return str(self) == other if isinstance(other, str) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return str(self) != other if isinstance(other, str) else super().__ne__(other)

    __hash__ = int.__hash__


# What `recover` can give, from best to worst. Stored studies count their trials in this order.
RECOVERED = (Status.CERTIFIED, Status.NOT_IDENTIFIABLE, Status.MISFIT, Status.INVALID)


def status_of(
    valid: Bool[NumArray, "..."], misfit: Bool[NumArray, "..."], deficient: Bool[NumArray, "..."]
) -> Int[Array, "..."]:
    """The worst that applies."""
    statuses = [Status.INVALID, Status.MISFIT, Status.NOT_IDENTIFIABLE]
    xp = namespace(valid, misfit, deficient)
    return xp.select([~valid, misfit, deficient], statuses, Status.CERTIFIED)


@exportable
class Certificate(eqx.Module):
    """Whether the data determine the coefficients, and how well.

    The residual, the singular values and the condition have derivatives. The bounds and the
    clearance have none: asking for a gradient raises, and forward mode gives NaN.

    Attributes:
        status: A `Status` for each target.
        rank: How many directions in the dictionary stand clear of the data's error.
        error_bounds: A bound for each coefficient; infinite where the data give none.
        residual: ‖G c − b‖ / ‖b‖ for each target, with rows weighted as in the fit.
        singular_values: Those of G with weighted rows and unit columns, one per term.
        clearance: The singular values of G in units of its error. Those above 3 make the rank.
    """

    status: Int[Array, "*targets"]
    rank: Int[Array, ""]
    error_bounds: Float[Array, "terms *targets"]
    residual: Float[Array, "*targets"]
    singular_values: Float[Array, " terms"]
    clearance: Float[Array, " terms"]

    @property
    def certified(self) -> Array:
        return self.status == Status.CERTIFIED

    @property
    def condition(self) -> Array:
        """The condition number of the column-scaled G; infinite if it is singular."""
        with np.errstate(divide="ignore", over="ignore"):
            return self.singular_values[..., 0].clip(min=1.0) / self.singular_values[..., -1]
