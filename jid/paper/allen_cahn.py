"""The Allen–Cahn example of Boullé et al. (arXiv 2607.15832)."""

from typing import TYPE_CHECKING

import numpy as np

from jid.fem.experiment import FiniteElementExperiment
from jid.montecarlo.samplers import GaussianField
from jid.paper.odes import Example

if TYPE_CHECKING:
    from skfem import Basis

EQUATION = "0.25*dx(u, 2) + 0.25*dy(u, 2) - 5*u - u^3 + u^5 = f"
FORMULA = "f ~ dx(dx(u)) + dx(dy(u)) + dy(dx(u)) + dy(dy(u)) + poly(u, degree=5)"
TRUTH = np.array([0.25, 0, 0, 0.25, 0, -5, 0, -1, 0, 1])
# The paper's text says a variance of 10, but its figures need this standard deviation.
FORCING_STD, FORCING_LENGTH = 10.0, 0.05


def unit_square(cells: int) -> "Basis":
    import skfem

    mesh = skfem.MeshTri.init_tensor(*[np.linspace(0, 1, cells + 1)] * 2)
    return skfem.Basis(mesh, skfem.ElementTriP1())


def allen_cahn(cells: int = 100, formula: str = FORMULA) -> Example[FiniteElementExperiment]:
    """P1 elements on the unit square, u = 0 on its boundary, and a Gaussian-process forcing."""
    basis = unit_square(cells)
    experiment = FiniteElementExperiment(basis, EQUATION, formula, {"f": basis.zeros()})
    sampler = GaussianField(basis.doflocs, FORCING_LENGTH, FORCING_STD)
    return Example(experiment, sampler, TRUTH[:, None])
