"""`Fit`: identified equations, as values that can be read, printed and stored."""

import functools
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import equinox as eqx
import numpy as np

from jid.models import storage
from jid.models.equation import Equation
from jid.models.text import relation, wrapped
from jid.solver.certificate import Status

_MOST_RELATIONS = 6


@dataclass(frozen=True)
class _Advice:
    """Advice may assemble further systems, so it waits until it is read or pickled."""

    equations: Sequence[Equation] = field(compare=False)
    write: Callable[[], list[str]] = field(compare=False)

    @functools.cached_property
    def sentences(self) -> list[str]:
        return self.write()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Advice, (self.equations, functools.partial(list, self.sentences))


class Fit(eqx.Module):
    """The result of `identify` and `refine`. Print it for a report.

    Args:
        equations: An `Equation` for each target. `fit["dt(x)"]` is the one for that target.
        advisor: A function that writes the `advice`. It is called once, when that is needed.

    Example:
        >>> t = np.linspace(0, 5, 201)
        >>> fit = jid.identify(jid.Samples({"t": t}, {"x": np.exp(-t)}), "dt(x) ~ x^2")
        >>> str(fit["dt(x)"].status), fit.advice[0].partition(":")[0]
        ('misfit', 'Add x to the terms of dt(x)')
    """

    equations: tuple[Equation, ...]
    _advice: _Advice = eqx.field(repr=False, static=True)

    def __init__(
        self, equations: Sequence[Equation], advisor: Callable[[], list[str]] = list
    ) -> None:
        self.equations = tuple(equations)
        self._advice = _Advice(self.equations, advisor)

    @property
    def certified(self) -> bool:
        """Whether every equation is certified. One that is only `selected` is not."""
        return all(equation.status == Status.CERTIFIED for equation in self.equations)

    @property
    def refined(self) -> bool:
        """Whether these are maximum-likelihood estimates, from `refine`."""
        return all(equation.refined for equation in self.equations)

    @property
    def covariance(self) -> np.ndarray:
        """That of all the equations' coefficients, in order. Shared data correlate them."""
        width = max(each.factor.shape[1] for each in self.equations)
        factors = (each.factor for each in self.equations)
        factor = np.concatenate([np.pad(f, ((0, 0), (0, width - f.shape[1]))) for f in factors])
        return factor @ factor.T

    @property
    def variables(self) -> list[str]:
        """The variables that the equations mention."""
        return list(storage.names_of(self.equations)["variables"])

    @property
    def advice(self) -> list[str]:
        """What to do next, in sentences; empty if nothing needs doing."""
        # Advice is no leaf, so it stays when other numbers are put in, as by deserialising.
        now, then = ([e.to_dict() for e in own.equations] for own in (self, self._advice))
        return list(self._advice.sentences) if now == then else []

    def __getitem__(self, target: str) -> Equation:
        for equation in self.equations:
            if equation.target.replace(" ", "") == str(target).replace(" ", ""):
                return equation
        targets = ", ".join(equation.target for equation in self.equations)
        raise KeyError(f"No equation for {target!r}; the targets are {targets}.")

    def to_dict(self) -> dict[str, Any]:
        """Returns plain JSON values, in which a number that does not exist is None."""
        return storage.to_dict(self.equations)

    @classmethod
    def from_dict(cls, content: Any, functions: Collection[str] | None = None) -> "Fit":
        """Returns the fit whose `to_dict` is `content`. `functions` is as in `load`."""
        return cls(storage.from_dict(content, functions or ()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_dict` as JSON to `path`. A failure leaves any file of that name as it was."""
        storage.write_json(path, self.to_dict())

    @classmethod
    def load(cls, path: str | os.PathLike[str], functions: Collection[str] | None = None) -> "Fit":
        """Read a file that `save` wrote.

        Args:
            path: The JSON file.
            functions: The names of your own functions. Only a file from jid 0.2 needs them, and
                only for a name that could be a derivative, such as `dv`.

        Returns:
            The fit, without its advice.
        """
        return cls.from_dict(storage.read_json(path), functions)

    def to_sympy(self) -> list[Any]:
        """Returns a `sympy.Eq` for each equation, whose variables are functions of the axes."""
        # SymPy takes half a second to import.
        from jid.models import symbolic

        return symbolic.to_sympy(self.equations)

    def to_latex(self) -> str:
        """Returns an `aligned` environment with the terms that the report shows."""
        from jid.models import symbolic

        return symbolic.to_latex(self.equations)

    def __str__(self) -> str:
        lines = [str(each) for each in self.equations]
        found = [relation(row, each.terms) for each in self.equations for row in each.relations]
        if found := list(dict.fromkeys(found)):
            lines += ["", "Relations that hold on these data, to within their error:"]
            lines += [wrapped(text, "  ") for text in found[:_MOST_RELATIONS]]
            lines += [f"  and {len(found) - _MOST_RELATIONS} more"] * (len(found) > _MOST_RELATIONS)
        if advice := self.advice:
            lines += ["", "What to do next:", *(wrapped(text, "  - ") for text in advice)]
        return "\n".join(lines)
