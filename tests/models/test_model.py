"""Models to use: simulation against SciPy, scores, exports and saved files."""

import json
import os
from pathlib import Path

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sympy
from helpers import samples, trajectory

import jid

STORED = Path(__file__).parents[1] / "stored" / "format_1.json"


def duffing(force, start, end=10, count=501):
    def field(t, s):
        return [s[1], (force(t) - 0.4 * s[1] - 2 * s[0] - 3 * s[0] ** 3) / 2]

    return trajectory(field, start, end, count, rtol=1e-11)


def stored(*equations):
    def entry(target, side):
        return json.loads(STORED.read_text())["equations"][0] | {
            "target": target,
            "terms": list(side),
            "coefficients": list(side.values()),
            "error_bounds": [1e-20] * len(side),
        }

    return jid.Fit.from_dict({"format": 1, "equations": [entry(*each) for each in equations]})


def test_format_1_opens_whole_and_saves_as_it_was(tmp_path):
    model = jid.Model.load(STORED)
    assert (model.states, model.forcings) == (("q", "dt(q)"), ("f",))
    model.save(tmp_path / "copy.json")
    assert json.loads((tmp_path / "copy.json").read_text()) == json.loads(STORED.read_text())


def test_a_forced_second_order_model_simulates():
    model = jid.Model.load(STORED)
    t, expected = duffing(lambda t: np.sin(2 * t), [0, 1])
    for force in (lambda t: jnp.sin(2 * t), np.sin(2 * t)):
        found = model.simulate({"dt(q)": 1, "q": 0}, t, {"f": force})
        np.testing.assert_allclose([found["q"], found["dt(q)"]], expected, atol=1e-7)
    t, expected = duffing(lambda t: float(t >= 2), [0, 0])
    found = model.simulate([0, 0], t, {"f": (t, 1.0 * (t >= 2))})
    np.testing.assert_allclose(found["q"], expected[0], atol=1e-7)
    with pytest.raises(ValueError, match="exactly: f"):
        model.simulate([0, 0], t)


def test_coupled_highest_derivatives_are_solved_for():
    fit = stored(
        ("dt(a, 2)", {"a": -2.0, "dt(b, 2)": -0.5}), ("dt(b, 2)", {"b": -1.0, "dt(a, 2)": -0.5})
    )
    inverse = np.linalg.inv([[1, 0.5], [0.5, 1]])
    t, expected = trajectory(
        lambda t, s: [*s[2:], *inverse @ [-2 * s[0], -s[1]]], [1, 0, 0, 1], 5, 50
    )
    found = jid.Model(fit).simulate([1, 0, 0, 1], t)
    np.testing.assert_allclose([found["a"], found["b"]], expected[:2], atol=1e-8)


def test_a_simulation_differentiates_and_reports_a_blow_up():
    model = jid.Model(stored(("dt(x)", {"x^2": 1.0})))
    slope = jax.grad(lambda start: model.simulate([start], [0.0, 1.0])["x"][-1])(0.5)
    assert slope == pytest.approx(4, rel=1e-7)
    with pytest.raises(RuntimeError, match="blew up"):
        model.simulate([2.0], [0.0, 1.0])


def test_the_times_of_a_simulation_differentiate():
    model = jid.Model(stored(("dt(x)", {"x": -2.0})))
    slopes = jax.grad(lambda times: model.simulate([1.0], times)["x"].sum())(np.array([0, 0.5, 1]))
    np.testing.assert_allclose(slopes, 2 * np.exp([-1, -2]) @ [[1, -1, 0], [1, 0, -1]], rtol=1e-8)


def test_dense_output_does_not_count_against_max_steps():
    t = np.linspace(0, 1, 50_000)
    found = jid.Model(stored(("dt(x)", {"x": -2.0}))).simulate([1.0], t, max_steps=1_000)
    np.testing.assert_allclose(found["x"], np.exp(-2 * t), rtol=1e-9)


def test_dry_friction_sticks():
    model = jid.Model(stored(("dt(q, 2)", {"q": -1.0, "sign(dt(q))": -0.3})))
    t = np.linspace(0, 7, 71)
    swings = [0.3 + 0.7 * np.cos(t), -0.3 + 0.1 * np.cos(t)]
    expected = np.select([t < np.pi, t < 2 * np.pi], swings, -0.2)
    np.testing.assert_allclose(model.simulate([1, 0], t)["q"], expected, atol=1e-5)


def test_no_short_pulse_is_missed_by_a_stiff_solver_on_two_clocks():
    model = jid.Model(stored(("dt(x)", {"u": 1.0, "w": 1.0}), ("dt(y)", {"y": -1e6, "x": 1e6})))
    pulse = np.array([0, 1, 2, 3, 3 + 1e-6, 4, 5, 6, 7, 8]), 1e6 * (np.arange(10) == 3)
    t = np.linspace(0, 8, 12)
    found = model.simulate([0, 0], t, {"u": pulse, "w": t}, solver=diffrax.Kvaerno5())
    np.testing.assert_allclose(found["y"], (t > 3) + t**2 / 2 - 1e-6 * t, atol=1e-8)


def test_the_score_is_the_relative_error_on_a_held_out_run():
    t, (q, _) = duffing(lambda t: np.cos(3 * t), [0.5, -1])
    model, noise = jid.Model.load(STORED), 0.02 * np.random.default_rng(0).normal(size=len(t))
    gap = np.where((t > 4) & (t < 5), np.nan, q)
    assert model.score(samples(t, [gap, np.cos(3 * t)], "qf"))["q"] < 1e-6
    noisy = samples(t, [q + noise, np.cos(3 * t)], "qf")
    assert model.score(noisy, horizon=1.0)["q"] == pytest.approx(noise.std() / q.std(), rel=0.5)
    wrong = duffing(lambda t: 0.0, [0.5, -1])[1][0]
    score = model.score(samples(t, [q, 0.0], "qf"))["q"]
    assert score == pytest.approx(np.sqrt(np.mean((wrong - q) ** 2)) / q.std(), rel=1e-4)


def test_a_noisy_record_gives_its_start_even_where_the_run_is_sensitive_to_it():
    """Van der Pol's oscillator, from near its unstable rest. A wrong start shifts its phase."""
    model = jid.Model(stored(("dt(x, 2)", {"x": -1.0, "dt(x)": 1.5, "x^2*dt(x)": -1.5})))
    t, (x, _) = trajectory(
        lambda t, s: [s[1], 1.5 * (1 - s[0] ** 2) * s[1] - s[0]], [0.15, 0], 40, 1_000
    )
    for seed in range(6):
        noise = 0.03 * np.random.default_rng(seed).normal(size=len(t))
        assert model.score(samples(t, [x + noise], "x"))["x"] < 0.15


def test_exports():
    t = sympy.Symbol("t")
    q, f = sympy.Function("q")(t), sympy.Function("f")(t)
    (equation,) = jid.Model.load(STORED).to_sympy()
    assert equation.lhs == f
    assert sympy.nsimplify(equation.rhs) == 2 * q.diff(t, 2) + 2 * q.diff(t) / 5 + 2 * q + 3 * q**3
    fit = stored(("dt(egg_ratio)", {"1": -2.5e-7, "(S - exit)": 1.0, "drag(S)": 3.0}))
    assert fit.to_latex().splitlines()[1] == (
        r"\frac{d}{d t} \mathrm{egg\_ratio} &= - 2.5 \times 10^{-7} "
        r"+ \left(S - \mathrm{exit}\right) + 3\, \operatorname{drag}{\left(S \right)}"
    )


@pytest.mark.parametrize(
    ("equations", "message"),
    [
        ([("dt(u)", {"dx(u)": 1.0})], "Only an ODE"),
        ([("dt(x)", {"dt(x)^2": 1.0})], "linear in the highest"),
        ([("dt(x)", {"x": 1.0}), ("y", {"x": 1.0})], "one equation for each"),
        ([("dt(x)", {"__import__('os')": 1.0})], "not part of the formula language"),
    ],
)
def test_what_is_no_ode_is_refused(equations, message):
    with pytest.raises(ValueError, match=message):
        jid.Model(stored(*equations))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "reads only 1"),
        ("2.0, 0.4", "2.0", "one number for each term"),
        ("2.0, 0.4", "null, 0.4", "no number"),
        ('"certified"', '"fine"', "damaged"),
        ('"rank": 5,', "", "'rank' is missing"),
        ("}]}", "", "not valid JSON"),
        ("{", "[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_a_damaged_file_is_refused(old, new, message, tmp_path):
    (tmp_path / "bad.json").write_text(STORED.read_text().replace(old, new, 1))
    with pytest.raises(ValueError, match=message):
        jid.Fit.load(tmp_path / "bad.json")


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    (tmp_path / "model.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        jid.Fit.load(STORED).save(tmp_path / "model.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
