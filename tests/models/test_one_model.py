"""Every kind of fit simulates, scores, plots, saves and loads alike."""

import pickle
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

import jid

T = np.linspace(0, 6, 121)
STORED = Path(__file__).parents[1] / "stored"
FUNCTIONS = {"twice": lambda x: 2 * jnp.asarray(x)}


def record(start=4.0, seed=0):
    errors = 0.005 * np.random.default_rng(seed).normal(size=T.size)
    return jid.Samples({"t": T}, {"x": 1 + (start - 1) * np.exp(-0.8 * T) + errors})


@pytest.fixture(scope="module", params=["identify", "refine", "estimate"])
def fit(request):
    if request.param == "estimate":
        model = jid.Mechanism("dt(x) = a + b*twice(x)", functions=FUNCTIONS)
        return jid.estimate(model, record())
    weak = jid.identify(record(), "dt(x) ~ 1 + twice(x)", functions=FUNCTIONS)
    return jid.refine(weak, record()) if request.param == "refine" else weak


def test_a_saved_fit_is_the_same_fit(fit, tmp_path):
    fit.save(tmp_path / "fit.json")
    again = jid.load(tmp_path / "fit.json", FUNCTIONS)
    assert type(again) is type(fit) and again.to_dict() == fit.to_dict()
    for each in (fit, again, pickle.loads(pickle.dumps(fit))):
        assert each.status == "certified" and each.score(record(-2.0, seed=1))["x"] < 0.02


def test_any_fit_is_a_model(fit, tmp_path):
    fit.save(tmp_path / "fit.json")
    model = jid.Model.load(tmp_path / "fit.json", functions=FUNCTIONS)
    np.testing.assert_allclose(model.simulate([9.0], T)["x"], 1 + 8 * np.exp(-0.8 * T), atol=0.02)
    assert model.score(record()) == fit.score(record()) and model.to_latex() == fit.to_latex()
    np.testing.assert_allclose(model.findings.values[1:], [0.8, -0.4], rtol=0.01)
    np.testing.assert_allclose(model.findings.covariance[1:, 1:], fit.covariance[:2, :2])
    assert len(jid.plot_fit(fit, record(), figure=Figure()).axes[0].lines) == 2


def test_the_loader_of_one_kind_points_to_the_one_for_all():
    for kind, name in ((jid.Fit, "mechanism_1.json"), (jid.Estimate, "format_1.json")):
        with pytest.raises(ValueError, match=r"use jid\.load"):
            kind.load(STORED / name)
        assert not isinstance(jid.load(STORED / name), kind)


def test_a_fit_has_the_worst_status_of_its_equations():
    data = jid.Samples({"t": T}, {"x": np.exp(-T), "y": np.sin(3 * T)})
    fit = jid.identify(data, ["dt(x) ~ x", "dt(y) ~ y"])
    assert [str(each.status) for each in (*fit.equations, fit)] == ["certified", "misfit", "misfit"]


def test_a_delay_is_exported_as_it_was_written():
    u = np.sign(np.sin(2 * T))
    model = jid.Mechanism("dt(x) = u(t - lag) - k*x + u(t - 2)", inputs=["u"])
    x = model.simulate({"lag": 0.5, "k": 1.0, "x(0)": 0.0}, T, {"u": u})["x"]
    data = jid.Samples(
        {"t": T}, {"x": x + 1e-3 * np.random.default_rng(0).normal(size=T.size), "u": u}
    )
    fit = jid.estimate(model, data, known={"lag": 0.5, "x(0)": 0.0})
    assert "u(t - 2)" in str(fit.to_sympy()[0]) and "u(t - 0.5" in str(fit.to_sympy()[0])
    assert r"u{\left(- \mathrm{lag} + t \right)}" in fit.to_latex()


def test_a_share_of_the_reading_weighs_an_experiment():
    model, times = jid.Mechanism("dt(x) = -k*x"), np.array([0.0, 1.0, 2.0])
    system = model.experiment({"k": 0.5, "x(0)": 3.0}, times, noise="2%")({})
    np.testing.assert_allclose(system.G, np.array([[-1, 1 / 3], [-2, 1 / 3]]) / 0.02, rtol=1e-7)
