"""`Fit`: identified equations, as values that can be read, printed and stored."""

import math
import os
from collections.abc import Callable
from typing import Any

import equinox as eqx
import numpy as np

from jid.fitting import report, storage
from jid.formula.parsing import names_in
from jid.solver.certificate import Status


class Equation(eqx.Module):
    """target = Σ coefficients · terms, with its certificate.

    Attributes:
        error_bounds: Infinite where the data give none.
        relations: Rows v with Σ v · terms = 0 on the data, one for each missing rank.
        residual: The part of the target that is left unexplained, relative to the target.
        scatter: A matrix S such that coefficients + S·ξ, for standard normal ξ, fit about as well.
        standard_errors: Those of maximum likelihood, after `refine`.
    """

    target: str = eqx.field(static=True)
    terms: tuple[str, ...] = eqx.field(static=True)
    coefficients: np.ndarray
    error_bounds: np.ndarray
    rank: int
    status: Status
    relations: np.ndarray
    residual: float
    scatter: np.ndarray
    standard_errors: np.ndarray | None = None

    def to_dict(self) -> dict[str, Any]:
        errors = self.standard_errors
        return {
            "target": self.target,
            "terms": list(self.terms),
            "coefficients": [_number(value) for value in self.coefficients],
            "error_bounds": [_number(bound) for bound in self.error_bounds],
            "rank": self.rank,
            "status": str(self.status),
            "relations": self.relations.tolist(),
            "residual": _number(self.residual),
            **({} if errors is None else {"standard_errors": list(map(_number, errors))}),
        }

    def __str__(self) -> str:
        return report.equation(self)


class Fit(eqx.Module):
    """The result of `identify`. `fit["dt(x)"]` is the equation for that target."""

    equations: tuple[Equation, ...]
    # Advice may assemble further systems, so it waits until someone asks for it.
    advisor: Callable[[], list[str]] = eqx.field(default=list, repr=False, static=True)

    @property
    def certified(self) -> bool:
        return all(equation.status == Status.CERTIFIED for equation in self.equations)

    @property
    def refined(self) -> bool:
        """Whether these are maximum-likelihood estimates, from `refine`."""
        return all(equation.standard_errors is not None for equation in self.equations)

    @property
    def variables(self) -> list[str]:
        """The names that the equations mention."""
        return names_in(
            " + ".join(t for each in self.equations for t in (each.target, *each.terms))
        )

    @property
    def advice(self) -> list[str]:
        """What to do next, in sentences; empty if nothing needs doing."""
        return list(self.advisor())

    def __getitem__(self, target: str) -> Equation:
        for equation in self.equations:
            if equation.target.replace(" ", "") == str(target).replace(" ", ""):
                return equation
        targets = ", ".join(equation.target for equation in self.equations)
        raise KeyError(f"No equation for {target!r}; the targets are {targets}.")

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, in which a number that does not exist is None."""
        return {"format": storage.FORMAT, "equations": [eq.to_dict() for eq in self.equations]}

    @classmethod
    def from_dict(cls, content: Any) -> "Fit":
        return cls(tuple(Equation(**fields) for fields in storage.equation_fields(content)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_dict` as JSON. A failure leaves any file of that name as it was."""
        storage.write_json(path, self.to_dict())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Fit":
        return cls.from_dict(storage.read_json(path))

    def to_sympy(self) -> list[Any]:
        """A `sympy.Eq` for each equation, with every term. Variables are functions of the axes."""
        # SymPy takes half a second to import.
        from jid.fitting import symbolic

        return symbolic.to_sympy(self.equations)

    def to_latex(self) -> str:
        """An `aligned` environment with the terms that the report shows."""
        from jid.fitting import symbolic

        return symbolic.to_latex(self.equations)

    def __str__(self) -> str:
        return report.fit(self)


def _number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
