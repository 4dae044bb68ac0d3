"""Allen–Cahn trials per second beside scikit-fem and SciPy; a designed forcing; the cavity."""

import argparse
import time

import jax
import numpy as np
import scipy.linalg
import skfem
from scipy.sparse.linalg import splu
from skfem.helpers import dot, grad
from tables import show

import jid
from jid.paper import allen_cahn as example
from jid.paper import cavity


def plain(basis, forcing):
    """Newton's method and the ten terms as scikit-fem's examples would write them."""

    @skfem.LinearForm
    def residual(v, w):
        return -dot(grad(w.u), grad(v)) / 4 + (w.u**5 - w.u**3 - 5 * w.u - w.f) * v

    @skfem.BilinearForm
    def jacobian(s, v, w):
        return -dot(grad(s), grad(v)) / 4 + (5 * w.u**4 - 3 * w.u**2 - 5) * s * v

    u, free = basis.zeros(), basis.complement_dofs(basis.get_dofs())
    for _ in range(20):
        load = residual.assemble(basis, u=u, f=forcing)
        if np.linalg.norm(load[free]) < 1e-14:
            break
        u -= skfem.solve(*skfem.condense(jacobian.assemble(basis, u=u), load, I=free))
    forms = [lambda v, w, i=i, j=j: -w.u.grad[j] * v.grad[i] for i in (0, 1) for j in (0, 1)]
    forms += [*(lambda v, w, k=k: w.u**k * v for k in range(6)), lambda v, w: w.f * v]
    columns = np.transpose(
        [skfem.LinearForm(form).assemble(basis, u=u, f=forcing) for form in forms]
    )
    return scipy.linalg.lstsq(columns[free, :-1], columns[free, -1], 1e-12, lapack_driver="gelsy")[
        0
    ]


class Tuned:
    """Newton's method with a sparse LU, then pivoted QR. What no forcing changes is kept."""

    def __init__(self):
        self.basis = basis = example.unit_square(100)
        self.free = basis.complement_dofs(basis.get_dofs())
        self.slopes = [
            skfem.BilinearForm(lambda u, v, _, i=i, j=j: -u.grad[j] * v.grad[i]).assemble(basis)
            for i in (0, 1)
            for j in (0, 1)
        ]
        self.mass = skfem.BilinearForm(lambda u, v, _: u * v).assemble(basis)
        self.linear = (self.slopes[0] + self.slopes[3]) / 4 - 5 * self.mass

    def load(self, density):
        return skfem.LinearForm(lambda v, w: w.g * v).assemble(self.basis, g=density)

    def __call__(self, forcing):
        u, b, free = self.basis.zeros(), self.mass @ forcing, self.free
        for _ in range(20):
            at = np.asarray(self.basis.interpolate(u))
            square = at * at
            residual = (self.linear @ u + self.load(at * square * (square - 1)) - b)[free]
            if np.linalg.norm(residual) < 1e-14:
                break
            bend = skfem.BilinearForm(lambda s, v, w: w.g * s * v)
            jacobian = self.linear + bend.assemble(self.basis, g=square * (5 * square - 3))
            u[free] -= splu(jacobian[free][:, free].tocsc(), "MMD_AT_PLUS_A").solve(residual)
        powers = np.cumprod([np.ones_like(at), *[at] * 5], axis=0)
        G = np.transpose([*(matrix @ u for matrix in self.slopes), *map(self.load, powers)])
        return scipy.linalg.lstsq(G[free], b[free], 1e-12, lapack_driver="gelsy")[0]


def speed(trials):
    experiment, sampler, truth = example.allen_cahn()
    key = jax.random.key(0)
    jid.monte_carlo(experiment, sampler, 1, key=key)
    study = jid.monte_carlo(experiment, sampler, trials, key=key)
    results, tuned = {"jid": (trials / study.seconds, study.coefficients[..., 0])}, Tuned()
    for name, loop in {"plain loop": lambda f: plain(tuned.basis, f), "tuned loop": tuned}.items():
        started = time.perf_counter()
        found = np.array([loop(forcing) for forcing in study.inputs[:16]])
        results[name] = len(found) / (time.perf_counter() - started), found
    rows = [
        {
            "method": name,
            "trials/s": f"{rate:.1f}",
            "jid ÷ this": f"{results['jid'][0] / rate:.1f}",
            "median error": f"{np.nanmedian(np.abs(found - truth.T).max(axis=1)):.1e}",
        }
        for name, (rate, found) in results.items()
    ]
    show(f"Allen–Cahn, 100 × 100, on {study.device}; {study.failed.sum()} failed", rows)


def design():
    """Smooth forcings with the random ones' energy, for noise on u."""
    formula = example.FORMULA.replace(" + dy(dx(u))", "")
    experiment, field, truth = example.allen_cahn(formula=formula)
    limit, key, noise = jid.limit_rms(example.FORCING_STD), jax.random.key(0), {"u": 1e-7}
    started = time.perf_counter()
    best = jid.design(
        lambda white: experiment(limit(field.colour(white))),
        jax.random.normal(key, field.shape),
        project=jid.limit_rms(1.0),
        criterion="A",
        starts=2,
        steps=30,
        key=key,
    )
    seconds, forcing = time.perf_counter() - started, limit(field.colour(best.input))

    def error(sampler):
        study = jid.monte_carlo(experiment, sampler, 32, key=key, noise=noise)
        return np.nanmedian(
            np.linalg.norm(study.coefficients - np.delete(truth, 2, 0), axis=(1, 2))
        )

    errors = error(field), error(jid.Gaussian(forcing, 0.0))
    row = {
        "random": f"{errors[0]:.1e}",
        "designed": f"{errors[1]:.1e}",
        "search": f"{seconds:.0f} s",
    }
    show(f"Median coefficient error at noise {noise}", [row])


def centrelines(path):
    y, u, x, v = np.loadtxt(path, delimiter=",", skiprows=3).T
    flow, middle = cavity.cavity(), np.full(len(y), 0.5)
    # The published lid moves left.
    across = cavity.sampled(flow.velocity, flow.u, np.array([middle, y])) + u
    up = cavity.sampled(flow.velocity, flow.v, np.array([1 - x, middle])) - v
    fit = jid.identify(cavity.cavity(strain_rate=True).fields, list(cavity.MOMENTUM))
    row = {
        "u": f"{np.abs(across).max():.1e}",
        "v": f"{np.abs(up).max():.1e}",
        "strain-rate data": ", ".join(f"{e.status} ({e.residual:.2g})" for e in fit.equations),
    }
    show("Cavity: largest difference from Botella and Peyret's centrelines", [row])


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=256)
    parser.add_argument("--design", action="store_true")
    parser.add_argument("--centrelines", help="a CSV file with the columns y, u, x, v")
    options = parser.parse_args()
    speed(options.trials)
    if options.design:
        design()
    if options.centrelines:
        centrelines(options.centrelines)
