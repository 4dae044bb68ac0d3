"""`Plan`: every choice that assembly makes by looking at the values."""

from typing import NamedTuple

import equinox as eqx

from jid.formula.expression import Derivative
from jid.formula.formula import Formula
from jid.runtime.arrays import NumArray
from jid.samples.stamps import Clock


class Scale(eqx.Module):
    """The tests along one axis: `rows` of them, for a record of this many `samples`.

    Attributes:
        lag: The steps in which the data turn by about one radian.
        stride: For splines, the steps to a cell.
        sweep: For sines, as in `Sines`.
        block: Noise may be drawn once for so many samples, over which the tests are smooth.
    """

    lag: NumArray | float
    stride: NumArray | None
    sweep: NumArray | None
    rows: int = eqx.field(static=True)
    samples: int = eqx.field(static=True)
    block: int = eqx.field(static=True, default=1)


class Even(NamedTuple):
    """The `stride` and `sweep` of a `Scale` as plain numbers, from which tables can be made.

    Traced code takes a record's times to be even without a check only if they `surely` are.
    """

    stride: float | None
    sweep: float | None
    surely: bool = False


class Timing(NamedTuple):
    """The channel that is spelled `name` is read `lag` steps later, plus `blur` times its second
    difference. A value that is held until the next sample has the lag −1/2."""

    name: str
    lag: float = 0.0
    blur: float = 0.0

    @property
    def held(self) -> bool:
        return abs(self.lag) == 0.5


class Plan(eqx.Module):
    """How a formula is tested on a record. `jid.plan` makes one, and `jid.assemble` follows it.

    It is a pytree, so it may be an argument of a compiled function or a constant inside one.

    Attributes:
        family: The test functions, "sines" or "compact".
        complete: Whether it serves only records with no missing value and no gap.
        regular: Whether the record is so, and no shift or jump cuts it either.
        scales: The number and size of the tests along each axis.
        width: The samples in each local polynomial.
        clocks: For each axis, the even one that its stamps may only approach.
        repeated: The variables whose repeated values say nothing new.
        jumping: The series that may jump, each with the order of its highest derivative, or 1.
        states: Variables that have an equation elsewhere, and so are no inputs of this one.
        switched: The inputs that rest between jumps. They may jump anywhere in a step if `midway`.
        parted: The spellings of the inputs at whose corners the record is cut.
        timings: Those of the channels that are early or late.
        quiet: The share of some channels' roughness that can be noise.
        smoothing: The cell size for each inner derivative of noisy values.
        even: For evenly spaced series, what traced code needs to make its tests ahead of time.
    """

    # Whatever is None is still to be chosen.
    family: str | None = eqx.field(static=True, default=None)
    complete: bool = eqx.field(static=True, default=False)
    regular: bool | None = eqx.field(static=True, default=None)
    scales: tuple[Scale, ...] | None = None
    width: NumArray | int | None = None
    clocks: tuple[Clock | None, ...] = eqx.field(static=True, default=())
    repeated: tuple[str, ...] = eqx.field(static=True, default=())
    jumping: tuple[tuple[str, int], ...] = eqx.field(static=True, default=())
    states: tuple[str, ...] = eqx.field(static=True, default=())
    switched: tuple[str, ...] = eqx.field(static=True, default=())
    midway: bool = eqx.field(static=True, default=False)
    parted: tuple[str, ...] = eqx.field(static=True, default=())
    timings: tuple[Timing, ...] = eqx.field(static=True, default=())
    quiet: tuple[tuple[str, float], ...] = eqx.field(static=True, default=())
    smoothing: tuple[tuple[Derivative, float], ...] = eqx.field(static=True, default=())
    even: Even | None = eqx.field(static=True, default=None, repr=False)
    # What the caller asked for.
    counts: tuple[int, ...] | None = eqx.field(static=True, default=None, repr=False)
    quadrature: str = eqx.field(static=True, default="high-order", repr=False)
    stated: tuple[str, ...] = eqx.field(static=True, default=(), repr=False)
    formula: Formula | None = eqx.field(static=True, default=None, repr=False)
