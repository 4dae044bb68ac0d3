"""The lid-driven cavity, solved with scikit-fem and SciPy so that jid only identifies it."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
import skfem
from scipy.sparse.linalg import SuperLU, splu
from skfem.helpers import dot, grad

from jid.fem.nodal import NodalFields

VISCOSITY = 1e-3
_TERMS = (
    "dx(dx({0})) + dx(dy({0})) + dy(dx({0})) + dy(dy({0})) + "
    "u*dx({0}) + u*dy({0}) + v*dx({0}) + v*dy({0})"
)
MOMENTUM = (f"dx(p) ~ {_TERMS.format('u')}", f"dy(p) ~ {_TERMS.format('v')}")
CONTINUITY = "0 ~ dx(u) + dy(u) + dx(v) + dy(v)"
CONTINUITY_TRUTH = np.array([1.0, 0.0, 0.0, 1.0])

# Newton's method from rest stalls at a Reynolds number of 1,000, so it climbs there on this mesh.
_COARSE, _FIRST_VISCOSITY, _VISCOSITY_STEP = 25, 1e-2, 1.8
_MOST_STEPS = 60
# The factors are kept for as long as each step shrinks the residual this much.
_CONTRACTION = 0.25


def momentum_truth(viscosity: float = VISCOSITY) -> np.ndarray:
    return np.array([viscosity, 0, 0, viscosity, -1, 0, 0, -1])


class CavityFlow(NamedTuple):
    """Taylor–Hood bases, and the coefficients of u, v and p on them."""

    velocity: skfem.Basis
    pressure: skfem.Basis
    u: np.ndarray
    v: np.ndarray
    p: np.ndarray

    @property
    def fields(self) -> NodalFields:
        bases = {"u": self.velocity, "v": self.velocity, "p": self.pressure}
        return NodalFields(bases, {"u": self.u, "v": self.v, "p": self.p})


def cavity(cells: int = 100, viscosity: float = VISCOSITY, strain_rate: bool = False) -> CavityFlow:
    """The steady flow under a lid that moves right, with ν∇u:∇φ or else 2νε(u):ε(φ)."""
    stages = int(np.ceil(np.log(_FIRST_VISCOSITY / viscosity) / np.log(_VISCOSITY_STEP))) + 1
    problem = _Cavity(min(cells, _COARSE), strain_rate)
    state = np.zeros(problem.ends[-1])
    for stage in np.geomspace(_FIRST_VISCOSITY, viscosity, max(stages, 2)):
        state = problem.solved(state, stage)
    if cells > _COARSE:
        coarse, problem = problem.flow(state), _Cavity(cells, strain_rate)
        state = problem.solved(problem.interpolated(coarse), viscosity)
    return problem.flow(state)


def sampled(basis: skfem.Basis, values: np.ndarray, points: np.ndarray) -> np.ndarray:
    """A field at `points`, a few at a time: scikit-fem's search takes memory quadratic in them."""
    chunks = np.array_split(points, len(points.T) // 512 + 1, axis=1)
    return np.concatenate([basis.probes(chunk) @ values for chunk in chunks])


class _Cavity:
    def __init__(self, cells: int, strain_rate: bool) -> None:
        mesh = skfem.MeshTri.init_tensor(*[np.linspace(0, 1, cells + 1)] * 2)
        self.velocity = basis = skfem.Basis(mesh, skfem.ElementTriP2(), intorder=5)
        self.pressure = basis.with_element(skfem.ElementTriP1())
        self.ends = np.cumsum([basis.N, basis.N, self.pressure.N])
        walls = basis.get_dofs().flatten()
        self.walls = np.r_[walls, walls + basis.N]
        self.free = np.setdiff1d(np.arange(self.ends[-1]), self.walls)
        x, y = basis.doflocs
        # The lid's two corners belong to the walls.
        self.lid = np.flatnonzero(np.isclose(y, 1) & ~np.isclose(x, 0) & ~np.isclose(x, 1))

        def slopes(i: int, j: int) -> scipy.sparse.csr_matrix:
            return skfem.BilinearForm(lambda u, v, _: u.grad[i] * v.grad[j]).assemble(basis)

        def divergence(i: int) -> scipy.sparse.csr_matrix:
            form = skfem.BilinearForm(lambda u, q, _: -u.grad[i] * q)
            return form.assemble(basis, self.pressure)

        self.viscous = scipy.sparse.block_diag([slopes(0, 0) + slopes(1, 1)] * 2)
        if strain_rate:
            self.viscous += scipy.sparse.bmat([[slopes(i, j) for j in (0, 1)] for i in (0, 1)])
        self.divergence = scipy.sparse.hstack([divergence(0), divergence(1)])
        self.area, self.strain_rate = 1 / cells**2, strain_rate

    def flow(self, state: np.ndarray) -> CavityFlow:
        u, v, p = np.split(state, self.ends[:2])
        return CavityFlow(self.velocity, self.pressure, u, v, p)

    def interpolated(self, coarse: CavityFlow) -> np.ndarray:
        nodes = self.velocity.doflocs
        u, v = (sampled(coarse.velocity, values, nodes) for values in (coarse.u, coarse.v))
        return np.r_[u, v, sampled(coarse.pressure, coarse.p, self.pressure.doflocs)]

    def solved(self, start: np.ndarray, viscosity: float) -> np.ndarray:
        """Newton's method, which reuses its factors, until rounding stops the residual."""
        state = start.copy()
        state[self.walls], state[self.lid] = 0.0, 1.0
        factors, before = None, np.inf
        for _ in range(_MOST_STEPS):
            residual = self._residual(state, viscosity)[self.free]
            size = float(np.linalg.norm(residual))
            if size < 1e-14 and size > before / 2:
                return state
            if factors is None or (size > _CONTRACTION * before and size > 1e-14):
                factors = self._factors(state, viscosity)
            state[self.free] -= factors.solve(residual)
            state[self.ends[1] :] -= state[self.ends[1] :].mean()
            before = size
        raise RuntimeError("The cavity flow did not converge: use more cells, or more viscosity.")

    def _wind(self, state: np.ndarray) -> list[skfem.DiscreteField]:
        return [self.velocity.interpolate(part) for part in np.split(state, self.ends[:2])[:2]]

    def _residual(self, state: np.ndarray, viscosity: float) -> np.ndarray:
        wind, p = self._wind(state), self.pressure.interpolate(state[self.ends[1] :])
        slopes = np.array([grad(u) for u in wind])
        strain = slopes + slopes.swapaxes(0, 1) if self.strain_rate else slopes
        stress = viscosity * strain - np.eye(2)[..., None, None] * np.asarray(p)
        load = skfem.LinearForm(lambda v, w: w.density * v + dot(w.flux, grad(v)))
        momentum = [
            load.assemble(self.velocity, density=dot(np.array(wind), slope), flux=flux)
            for slope, flux in zip(slopes, stress, strict=True)
        ]
        source = skfem.LinearForm(lambda q, w: -w.density * q)
        return np.concatenate([*momentum, source.assemble(self.pressure, density=np.trace(slopes))])

    def _factors(self, state: np.ndarray, viscosity: float) -> SuperLU:
        wind, basis = self._wind(state), self.velocity
        carried = skfem.BilinearForm(lambda u, v, w: dot(w.wind, grad(u)) * v)
        mass = skfem.BilinearForm(lambda u, v, w: w.density * u * v)
        sheared = [[mass.assemble(basis, density=slope) for slope in grad(u)] for u in wind]
        momentum = (
            viscosity * self.viscous
            + scipy.sparse.block_diag([carried.assemble(basis, wind=np.array(wind))] * 2)
            + scipy.sparse.bmat(sheared)
        )
        # A slight compressibility, in the factors only, fixes the pressure's constant and spares
        # pivoting, which would undo the ordering and cost ten times the time.
        slack = -1e-7 * self.area * scipy.sparse.eye(self.pressure.N)
        jacobian = scipy.sparse.bmat(
            [[momentum, self.divergence.T], [self.divergence, slack]], format="csc"
        )
        return splu(
            jacobian[self.free][:, self.free],
            permc_spec="MMD_AT_PLUS_A",
            diag_pivot_thresh=0.0,
            options={"SymmetricMode": True},
        )
