"""Finite elements against scikit-fem's own assembly and SciPy's solvers."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import skfem
from skfem.helpers import dot, grad
from typer.testing import CliRunner

import jid
from jid.cli import app
from jid.paper import cavity

RANDOM = np.random.default_rng(0)
DISC = skfem.MeshTri.init_circle(2)
DISC = skfem.MeshTri(DISC.p + 0.02 * RANDOM.normal(size=DISC.p.shape), DISC.t)
P1, P2 = (skfem.Basis(DISC, element()) for element in (skfem.ElementTriP1, skfem.ElementTriP2))


def inside(basis):
    return basis.complement_dofs(basis.get_dofs())


@pytest.mark.parametrize(
    "basis",
    [P1, P2, skfem.Basis(skfem.MeshTet().refined(2), skfem.ElementTetP1())],
    ids=["P1", "P2", "tetrahedra"],
)
def test_columns_are_the_galerkin_forms(basis):
    u, k = RANDOM.normal(size=(2, basis.N))
    forms = {
        "dx(u, 2)": lambda v, w: -w.u.grad[0] * v.grad[0],
        "dy(k*dx(u))": lambda v, w: -w.k * w.u.grad[0] * v.grad[1],
        "dy(x*u^2, 2)": lambda v, w: -2 * w.x[0] * w.u * w.u.grad[1] * v.grad[1],
        "a*y*sin(u)*dx(x*k)": lambda v, w: (
            3 * w.x[1] * np.sin(w.u) * (w.k + w.x[0] * w.k.grad[0]) * v
        ),
        "(1 - dx(k))": lambda v, w: v + w.k * v.grad[0],
    }
    data = jid.NodalFields(basis, {"u": u, "k": k, "a": 3.0})
    system = jid.assemble(data, "0 ~ " + " + ".join(forms))
    expected = [skfem.LinearForm(form).assemble(basis, u=u, k=k) for form in forms.values()]
    np.testing.assert_allclose(system.G, np.transpose(expected)[inside(basis)], atol=1e-12)


def reaction_diffusion(basis, f, held=()):
    """Newton's method for Δu − 2 u_x − 3u³ = f, with u = x on the boundary and at `held`."""
    residual = skfem.LinearForm(
        lambda v, w: -dot(grad(w.u), grad(v)) - (2 * w.u.grad[0] + 3 * w.u**3 + w.f) * v
    )
    jacobian = skfem.BilinearForm(
        lambda s, v, w: -dot(grad(s), grad(v)) - (2 * s.grad[0] + 9 * w.u**2 * s) * v
    )
    u, free = basis.doflocs[0].copy(), np.setdiff1d(inside(basis), held)
    for _ in range(12):
        parts = jacobian.assemble(basis, u=u), residual.assemble(basis, u=u, f=f)
        u -= skfem.solve(*skfem.condense(*parts, I=free))
    return u


FORMULA = "f ~ dx(u, 2) + dy(u, 2) + dx(u) + u + u^3"
TRUTH = np.array([1, 1, -2, 0, -3])
FORCING = 20 * np.sin(3 * P2.doflocs[0]) * np.cos(2 * P2.doflocs[1] + 1)
SOLUTION = reaction_diffusion(P2, FORCING)


def fitted(u, formula=FORMULA, dirichlet=(), **options):
    data = jid.NodalFields(P2, {"u": u, "f": FORCING}, dirichlet)
    return jid.identify(data, formula, **options)


@pytest.mark.parametrize(
    ("spoil", "options", "error"),
    [
        (lambda u: u, {}, 1e-15),
        (lambda u: u + 1e-10 * RANDOM.normal(size=len(u)), {}, 1e-10),
        (lambda u: u.astype(np.float32), {}, 1e-7),
        (lambda u: u + 1e-4 * RANDOM.normal(size=len(u)), {"noise": 1e-4, "inputs": ["f"]}, 1e-4),
    ],
    ids=["exact", "solver tolerance", "float32", "noise"],
)
def test_bounds_hold_on_an_unstructured_disc(spoil, options, error):
    (equation,) = fitted(spoil(SOLUTION), **options).equations
    assert equation.status == jid.Status.CERTIFIED
    assert np.all(np.abs(equation.coefficients - TRUTH) <= equation.error_bounds)
    assert equation.error_bounds.max() < 1e5 * error


def test_what_breaks_the_equation_is_a_misfit():
    assert not fitted(SOLUTION + 1e-4 * RANDOM.normal(size=P2.N)).certified
    drowned = fitted(SOLUTION + 0.3 * RANDOM.normal(size=P2.N), noise=0.3, inputs=["f"])
    assert drowned.equations[0].status == jid.Status.NOT_IDENTIFIABLE
    held = inside(P2)[:1]
    pinned = reaction_diffusion(P2, FORCING, held)
    assert fitted(pinned).equations[0].status == jid.Status.MISFIT
    np.testing.assert_allclose(
        fitted(pinned, dirichlet=held).equations[0].coefficients, TRUTH, atol=1e-12
    )


def test_a_column_of_rounding_alone_adds_no_rank():
    data = jid.NodalFields(P1, {"u": RANDOM.normal(size=P1.N), "k": np.full(P1.N, 0.3)})
    system = jid.assemble(data, "u ~ 2*u + dx(1) + dx(k, 2) + u*dy(k)")
    assert jid.recover(system).certificate.rank == 1


def test_the_experiment_solves_differentiates_and_reports_failure():
    equation = "dx(u, 2) + dy(u, 2) - 2*dx(u) - a*u^3 = f"
    experiment = jid.FiniteElementExperiment(
        P2, equation, FORMULA, {"f": P2.zeros(), "a": 3.0}, start=P2.doflocs[0]
    )

    def size(a):
        u = experiment.simulate({"f": FORCING, "a": a}).variables["u"]
        return jnp.sum(u**2), u

    # With the cubic's sign turned, a forcing this strong has no solution near the start.
    strengths = np.array([3.0, 3 + 1e-5, 3 - 1e-5, -500.0])
    (sizes, solutions), slopes = jax.jit(jax.vmap(jax.value_and_grad(size, has_aux=True)))(
        strengths
    )
    np.testing.assert_allclose(solutions[0], SOLUTION, atol=1e-13)
    np.testing.assert_allclose(slopes[0], (sizes[1] - sizes[2]) / 2e-5, rtol=1e-7)
    assert np.isnan(sizes[3])
    failed = jid.recover(experiment({"f": FORCING, "a": -500.0}))
    assert failed.certificate.status == jid.Status.INVALID


def test_a_composite_basis_is_split_into_its_fields():
    mixed = skfem.Basis(DISC, skfem.ElementVector(skfem.ElementTriP2()) * skfem.ElementTriP1())
    values = RANDOM.normal(size=mixed.N)
    data = jid.NodalFields(mixed, {("u", "v", "p"): values})
    wind, pressure = mixed.interpolate(values)
    tests = mixed.with_element(skfem.ElementTriP1())
    density = wind[1] * wind.grad[0, 1] * pressure
    expected = skfem.LinearForm(lambda q, w: w.density * q).assemble(tests, density=density)
    system = jid.assemble(data, "0 ~ p*v*dy(u)", test="p")
    np.testing.assert_allclose(system.G[:, 0], expected[inside(tests)], atol=1e-13)


def test_the_strain_rate_form_is_a_misfit_for_the_papers_terms():
    data = cavity.cavity(16, viscosity=0.01, strain_rate=True).fields
    plain = jid.recover(jid.assemble(data, cavity.MOMENTUM[0])).certificate
    assert (plain.status, plain.rank) == (jid.Status.MISFIT, 7)
    coupled = jid.recover(
        jid.assemble(data, "dx(p) ~ dx(u, 2) + dy(u, 2) + dx(dy(v)) + u*dx(u) + v*dy(u)")
    )
    np.testing.assert_allclose(coupled.coefficients[:, 0], [0.02, 0.01, 0.01, -1, -1], atol=1e-13)


def test_reproduce_on_small_problems(tmp_path):
    """Duffing has no small size; test_assembly.py holds it to the paper's error."""
    required = {
        "allen-cahn": (5e-11, 9),
        "cavity-momentum": (1e-13, 14),
        "cavity-continuity": (1e-14, 3),
        "lorenz": (1e-10, 10),
        "hankel": (1e-10, 23),
        "circulant": (5e-13, 12),
    }
    options = ["--json", "--cells", "16", "--order", "12", "--figure", str(tmp_path / "one.png")]
    result = CliRunner().invoke(app, ["reproduce", *required, *options])
    rows = {row["example"]: row for row in json.loads(result.stdout)}
    assert list(rows) == list(required)
    for name, (error, rank) in required.items():
        assert rows[name]["error"] <= error and rows[name]["rank"] == rank, name
    assert rows["hankel"]["rank_with_one_probe"] == 12
    assert (tmp_path / "one.png").read_bytes().startswith(b"\x89PNG")
    assert "No example is called" in CliRunner().invoke(app, ["reproduce", "lorentz"]).stderr


@pytest.mark.parametrize("term", ["dx(u, 3)", "u*dx(u, 2)", "dx(dy(u))^2", "u*dx(k)", "dx(k, 2)"])
def test_terms_that_the_elements_cannot_represent(term):
    cells = P2.with_element(skfem.ElementTriP0())
    data = jid.NodalFields({"u": P2, "k": cells}, {"u": P2.ones(), "k": cells.ones()})
    with pytest.raises(ValueError, match="cannot represent"):
        jid.assemble(data, f"u ~ {term}")


def test_bad_fields():
    with pytest.raises(ValueError, match="its basis has"):
        jid.NodalFields(P2, {"u": P1.ones()})
    with pytest.raises(ValueError, match="not supported"):
        jid.NodalFields(skfem.Basis(DISC, skfem.ElementTriRT0()), {"u": P1.ones()})
    other = skfem.Basis(skfem.MeshTri(), skfem.ElementTriP1())
    with pytest.raises(ValueError, match="same mesh"):
        jid.NodalFields({"u": P1, "v": other}, {"u": P1.ones(), "v": other.ones()})


def test_a_gaussian_field_has_its_covariance():
    points = RANDOM.random((2, 30))
    field = jid.GaussianField(points, length_scale=0.3, std=2.0)
    factor = jax.jacfwd(field.colour)(np.zeros(field.shape)).reshape(30, -1)
    squares = np.sum((points[:, None] - points[..., None]) ** 2, axis=0)
    np.testing.assert_allclose(factor @ factor.T, 4 * np.exp(-squares / 0.18), atol=1e-12)


@pytest.mark.parametrize("tolerance", [1e-4, None])
def test_the_bounds_cover_a_solve_that_stopped_early(tolerance):
    stiffness = skfem.BilinearForm(lambda u, v, _: dot(grad(u), grad(v))).assemble(P1)
    mass = skfem.BilinearForm(lambda u, v, _: u * v).assemble(P1)
    u, f, free = P1.zeros(), P1.ones(), inside(P1)
    load, wanted = mass @ f, (tolerance or 1e-6) * np.linalg.norm((mass @ f)[free])
    while np.linalg.norm((stiffness @ u + 2 * mass @ u - load)[free]) > wanted:
        u = skfem.solve(*skfem.condense(stiffness, load - 2 * mass @ u, I=free))
    data = jid.NodalFields(P1, {"u": u, "f": f})
    (found,) = jid.identify(data, "f ~ (dx(u, 2) + dy(u, 2)) + u", tolerance=tolerance).equations
    assert found.status == jid.Status.CERTIFIED
    assert np.all(np.abs(found.coefficients - [-1, 2]) <= found.error_bounds)
