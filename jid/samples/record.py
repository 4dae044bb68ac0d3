"""`Record`: runs with the formula to test on them, and the way from weak forms to a system."""

from collections.abc import Sequence

import equinox as eqx
import numpy as np

from jid.formula.expression import UserFunctions
from jid.formula.formula import Formula
from jid.runtime.arrays import NumArray, changed, is_traced, namespace
from jid.runtime.backend import stop_gradient
from jid.runtime.compiling import is_outermost
from jid.samples.channels import Run, batches, channels_of
from jid.samples.errors import uncertainty
from jid.samples.integrators import drift
from jid.samples.plan import Plan
from jid.samples.weak_form import SampleForm
from jid.solver.system import LinearSystem, joined

# A system that has the tested shapes of a drift in place of its own, and the radians in its run.
Part = tuple[LinearSystem, NumArray]

# Past these, splines are far cheaper than sines. With fewer samples, they are more accurate.
_MOST_SINE_SAMPLES, _MOST_SINE_RUNS, _LEAST_SINE_SAMPLES = 1 << 17, 4, 32


class Record(eqx.Module):
    """All its leaves are arrays, so it can enter and leave `jit`."""

    runs: tuple[Run, ...]
    functions: UserFunctions
    plan: Plan
    tolerance: NumArray
    formula: Formula = eqx.field(static=True)
    inputs: tuple[str, ...] = eqx.field(static=True)

    @property
    def traced(self) -> bool:
        # A function may close over a traced parameter, where no one can see it.
        return is_traced(self) or bool(self.functions.by_name and not is_outermost())

    @property
    def regular(self) -> NumArray:
        each = [run.regular for run in self.runs]
        return namespace(*each).stack(each).all()

    @property
    def may_suit_sines(self) -> bool:
        shapes = [run.shape for run in self.runs]
        sized = all(_LEAST_SINE_SAMPLES <= shape[0] <= _MOST_SINE_SAMPLES for shape in shapes)
        few = len(shapes) <= _MOST_SINE_RUNS and len(shapes[0]) == 1
        return self.plan.family is None and sized and few and not self.formula.shifts

    def groups(self, plan: Plan, size: int | None = None) -> list[list[Run]]:
        """Series share their splines, in batches of about `size` samples. Other runs go alone."""
        if plan.family == "sines" or len(self.formula.axes) > 1:
            return [[run] for run in self.runs]
        return batches(self.runs, size) if size else [list(self.runs)]

    def form(self, runs: Sequence[Run], plan: Plan) -> SampleForm:
        if self.formula.shifts or plan.jumping or plan.parted:
            plan = changed(plan, regular=False)
        data = channels_of(runs, self.formula, plan)
        return SampleForm(data, self.formula, self.functions.by_name, self.inputs, plan)

    def part(self, form: SampleForm) -> Part:
        xp, elapsed = form.xp, form.fixed.elapsed
        spans = xp.stack([run.axes[0][-1] - run.start for run in stop_gradient(self.runs)])
        duration = (elapsed if form.plan.family == "sines" and elapsed is not None else spans).max()
        errors = uncertainty(form, duration)
        names = "allowance", "evident", "bias"
        allowed = {name: xp.maximum(getattr(errors, name), self.tolerance) for name in names}
        columns, errors = form.raw + form.unbiasing, changed(errors, **allowed)
        system = LinearSystem.of(self.formula, columns, errors, form.weights.any())
        return system, form.rates[0] * duration

    def whole(self, parts: Sequence[Part], family: str | None) -> LinearSystem:
        """Batches share a drift, but under sines each run has its own."""
        xp = namespace(parts[0][0].G)

        def drifting(some: Sequence[Part]) -> LinearSystem:
            systems, radians = zip(*some, strict=True)
            system = joined(systems)
            G, errors = stop_gradient(system.G), system.uncertainty
            if errors.drift is None:
                return system
            wavenumber = xp.maximum(xp.stack(radians).mean() / np.pi, 1.0)
            found = drift(G, errors.drift, errors.weights, wavenumber, errors.level)
            return changed(system, uncertainty=changed(errors, drift=stop_gradient(found)))

        system = (
            joined([drifting([part]) for part in parts]) if family == "sines" else drifting(parts)
        )
        sound = [(xp.diff(axis) > 0).all() for run in self.runs for axis in run.axes]
        sound += [self.regular] if self.plan.complete else []
        usable = xp.stack([system.valid for system, _ in parts]).any()
        return changed(system, valid=xp.stack([usable, *sound]).all())
