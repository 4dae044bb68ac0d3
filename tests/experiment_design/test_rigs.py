"""`design_run`: against known optimal designs, and against SciPy's runs of what it returns."""

import itertools
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.optimize import linprog
from typer.testing import CliRunner

import jid
from jid.cli import app
from jid.experiment_design.rig import grid
from jid.experiment_design.rig.waveforms import Allowed, Levels, Multisine
from jid.runtime import batched

KEY = jax.random.key(0)
DRUG = jid.Mechanism(["dt(g) = -ka*g", "dt(c) = ka*g - ke*c"], observe=["c"])
DOSED = {"ka": 4.298, "ke": 0.05884, "g(0)": 21.8 * (1 - 0.05884 / 4.298)}
LAG = jid.Mechanism("dt(x) = b*u - k*x", inputs=["u"])
PLAYED = jax.jit(lambda signal, t: signal(t))
LAGGED = {"b": 2.0, "k": 1.0}


def plan(model, rig, values=None, **options):
    return jid.design_run(model, rig, values=values, key=KEY, **options)


def drug_slopes(times):
    """The derivatives of the exact concentration by ka, ke and the dose."""
    (ka, ke, dose), t = np.array([*DOSED.values()])[:, None] + 1e-20j * np.eye(3), times[:, None]
    return (dose * ka / (ka - ke) * (np.exp(-ke * t) - np.exp(-ka * t))).imag * 1e20


def scipy_run(field, start, u, times):
    """The input is joined by lines through so many points that it is exact enough."""
    dense = np.linspace(0, times[-1], 20_001)
    table = np.concatenate([u(part) for part in np.split(dense[1:], 4)])
    table = np.r_[u(dense[:5_000])[0], table]

    def rates(t, y):
        return field(y, np.interp(t, dense, table))

    span, longest = (0, times[-1]), times[-1] / 500
    return table, solve_ivp(
        rates, span, start, t_eval=times, rtol=1e-7, atol=1e-10, max_step=longest
    ).y


def test_the_three_best_times_for_a_drug_come_from_a_saved_estimate(tmp_path):
    t = np.r_[0, np.geomspace(0.05, 48, 40)]
    c = 21.8 * (np.exp(-0.05884 * t) - np.exp(-4.298 * t))
    data = jid.Samples({"t": t}, {"c": c + 1e-2 * np.random.default_rng(0).normal(size=41)})
    fit = jid.estimate(DRUG, data, known={"c(0)": 0}, guess=DOSED, noise="constant")
    fit.save(path := tmp_path / "model.json")
    options = f"--duration 48 --sample-times 3 --criterion D --json --output {tmp_path / 'run.csv'}"
    result = CliRunner().invoke(app, f"design {path} {options}")
    found = json.loads(result.stdout)
    np.testing.assert_allclose(found["sample_times"], [0.229, 1.389, 18.42], rtol=2e-3)
    assert found["status"] == "certified" and result.stderr.startswith("Design: started")
    table = np.genfromtxt(tmp_path / "run.csv", delimiter=",", names=True)
    assert table.dtype.names == ("t", "g", "c", "readings")
    assert table["t"][table["readings"] > 0].tolist() == found["sample_times"]

    # With the data in hand, the information of the new readings adds to the old.
    best = plan(fit, jid.Rig(48, sample_times=3), criterion="D", pooled=True)
    G = drug_slopes(best.sample_times)
    information = G.T @ G / fit.summary.sensors["c"].noise ** 2
    information[:2, :2] += np.linalg.inv(fit.covariance[:2, :2])
    errors = [best.standard_errors[name] for name in DOSED]
    np.testing.assert_allclose(errors, np.sqrt(np.diag(np.linalg.inv(information))), rtol=1e-3)


def test_a_derived_quantity_gets_its_own_times():
    """By Elfving's theorem, a linear programme gives the least variance of the area under c."""
    best = plan(DRUG, jid.Rig(48, start={"c": 0}, sample_times=75, noise=1.0), DOSED, aim="g(0)/ke")
    rows, area = (
        drug_slopes(np.geomspace(0.01, 48, 1_000)).T,
        [0, -DOSED["g(0)"] / 0.05884**2, 1 / 0.05884],
    )
    least = linprog(np.ones(2_000), A_eq=np.hstack([rows, -rows]), b_eq=area).fun / np.sqrt(75)
    # That design is singular. Keeping the other unknowns determined may cost 3 %.
    assert least <= best.standard_errors["g(0)/ke"] < 1.03 * least and best.certificate.certified
    assert np.all(np.diff(best.sample_times) > 0)


def test_a_resonance_is_found_and_limits_hold_between_samples():
    def field(y, u, b=2e4, k=4e4, c=20.0):
        return [y[1], b * u - k * y[0] - c * y[1]]

    t = np.linspace(0, 0.25, 401)
    _, (x, _) = scipy_run(field, [0, 0], lambda s: np.sin(900 * s**2), t)
    noisy = {"x": x + 1e-3 * np.random.default_rng(0).normal(size=401), "u": np.sin(900 * t**2)}
    fit = jid.identify(jid.Samples({"t": t}, noisy), "dt(x, 2) ~ u + x + dt(x)")
    limits = {"u": (-1, 1), "dt(x)": (-600, 700)}
    rig = jid.Rig(0.25, limits, start={"x": 0}, slew={"u": 400}, at_rest=True, noise=0.01)
    best = plan(fit, rig)
    u, (x, v) = scipy_run(field, [0, 0], best.inputs["u"], np.linspace(0, 0.25, 10_001))
    assert 0.98 < abs(u).max() <= 1 and 390 < abs(np.diff(u)).max() / 1.25e-5 <= 400
    assert abs(u[[0, -1]]).max() < 1e-9 and -600 <= v.min() < -580 and v.max() <= 700
    assert abs(np.fft.rfft(u[:-1])).argmax() / 0.25 == pytest.approx(32, abs=4)
    assert min(best.comparison.values()) > 1.2 and best.comparison["random multisine"] > 2
    assert (
        best.status == jid.Status.CERTIFIED and pickle.loads(pickle.dumps(best)).band == best.band
    )

    # refine fits the start too, so the Cramér–Rao bound has five unknowns.
    def sensed(point):
        moved = lambda y, u: field(y, u, *point[:3])  # noqa: E731
        return scipy_run(moved, point[3:], best.inputs["u"], best.sample_times)[1][0]

    point, moves = np.array([2e4, 4e4, 20, 0, 0]), np.diag([200, 4, 0.02, 0.01, 1])
    G = np.array([(sensed(point + d) - sensed(point)) / d.sum() for d in moves]).T / 0.01
    bound = np.sqrt(np.diag(np.linalg.inv(G.T @ G)))[:3]
    np.testing.assert_allclose(list(best.standard_errors.values()), bound, rtol=0.03)


def relative_error(covariance):
    return jnp.log((covariance[0, 0] / 4 + covariance[1, 1]) / 2) / 2


def test_held_levels_are_the_best_of_all_corners_and_go_in_chunks(monkeypatch):
    sizes, call = [], batched.Batched.__call__

    def counted(self, batch):
        sizes.append(len(jax.tree.leaves(batch)[0]))
        return call(self, batch)

    monkeypatch.setattr(batched.Batched, "lanes", lambda *_: 8)
    monkeypatch.setattr(batched.Batched, "__call__", counted)
    rig = jid.Rig(8, {"u": (0, 1)}, start={"x": 0}, hold=1, samples=33, noise=0.01)
    best = plan(LAG, rig, LAGGED, starts=20, criterion=relative_error)
    assert max(sizes) == 8

    # x, its derivatives by log b and log k, and u make one linear system.
    step = expm(np.array([[-1, 0, 0, 2], [0, -1, 0, 2], [-1, 0, -1, 0], [0, 0, 0, 0]]) / 4)

    def error(levels):
        state, rows = np.zeros(4), []
        for level in np.repeat(levels, 4):
            rows.append((state := step @ np.r_[state[:3], level])[1:3] / 0.01)
        return np.sqrt(np.trace(np.linalg.inv(np.transpose(rows) @ rows)) / 2)

    least = min(error(corner) for corner in itertools.product([0, 1], repeat=8) if any(corner))
    assert error(best.inputs["u"].levels) <= 1.001 * least
    assert np.exp(best.value) == pytest.approx(least, rel=2e-3)
    np.testing.assert_allclose(best.run["u"][:-1], np.repeat(best.inputs["u"].levels, 4))


def test_the_table_holds_every_change_of_level_however_few_the_samples():
    rig = jid.Rig(2, {"u": (0, 1)}, start={"x": 0}, hold=0.3, samples=5, noise=0.01)
    best, middles = plan(LAG, rig, LAGGED), 0.005 + 0.01 * np.arange(200)
    played = best.run["u"][np.searchsorted(best.run["t"], middles) - 1]
    np.testing.assert_allclose(played, best.inputs["u"](middles))
    assert len(best.sample_times) == 5 and np.ptp(played) > 0


def test_limits_hold_for_every_plausible_model_or_are_named():
    def rig(low):
        return jid.Rig(8, {"u": (low, 1), "x": (None, 1)}, start={"x": 0}, hold=1, samples=33)

    sure, unsure = (plan(LAG, rig(0), LAGGED, spread=s).run["x"].max() for s in (0, 0.2))
    assert 0.98 < sure <= 1 and 0.5 < unsure < 0.9
    with pytest.raises(RuntimeError, match=r"keeps x at most 1 \(the nearest reaches 1\.59"):
        plan(LAG, rig(0.8), LAGGED)


def test_the_sensor_that_tells_most_is_chosen_and_ties_are_named():
    equations = ["dt(x) = a*b*u - k*x", "dt(y) = x - 9*y"]
    model = jid.Mechanism(equations, {"blind": "u", "faint": "y", "clear": "x"}, ["u"])
    rig = jid.Rig(8, {"u": (0, 1)}, start={"x": 0, "y": 0}, hold=1, sensors=1, noise=0.01)
    best = plan(model, rig, {"a": 2, "b": 1, "k": 1}, aim=["a", "a*b", "k"])
    assert best.sensors == ("clear",) and best.status == jid.Status.NOT_IDENTIFIABLE
    assert best.standard_errors["a"] == np.inf and best.standard_errors["a*b"] < 0.01
    assert "cannot determine a." in str(best)
    untied = plan(model, rig, {"a": 2, "b": 1, "k": 1}, aim=["a*b", "k"], known=["a"])
    assert best.standard_errors["k"] == pytest.approx(untied.standard_errors["k"], rel=0.02)


def test_a_stiff_model_is_sampled_at_each_of_its_time_scales():
    model = jid.Mechanism(["dt(x) = -a*x", "dt(y) = -b*y"], observe={"z": "x + y"})
    rig = jid.Rig(10, start={"x": 1, "y": 1}, sample_times=2)
    best = plan(model, rig, {"a": 1e6, "b": 0.5}, criterion="D")
    np.testing.assert_allclose(best.sample_times, [1e-6, 2], rtol=0.02)


def test_dry_friction_keeps_its_limits():
    model = jid.Mechanism("dt(v) = u - c*v - f*sign(v)", inputs=["u"])
    best = plan(
        model,
        jid.Rig(4, {"u": (-2, 2), "v": (-0.5, 0.5)}, start={"v": 0}, band=(0, 2)),
        {"c": 1, "f": 0.4},
    )
    u, v, peak = np.asarray(best.inputs["u"](np.linspace(0, 4, 100_000))), 0.0, 0.0
    for force in u.tolist():
        v += 4e-5 * (force - v - 0.4 * ((v > 0) - (v < 0)))
        peak = max(peak, abs(v))
    assert 0.48 < peak <= 0.5


@settings(max_examples=24)
@given(st.integers(0, 10**6), st.booleans(), st.booleans(), st.sampled_from([-1.0, 0.0, 0.5]))
def test_any_vector_is_brought_within_an_inputs_limits(seed, held, at_rest, low):
    random = np.random.default_rng(seed)
    allowed = Allowed(low, 2.0, random.uniform(0.5, 20), random.uniform(0.6, 2), at_rest)
    waveform = Levels(allowed, 3.0, 0.4) if held else Multisine(allowed, 3.0, range(2, 7), False)
    vector = waveform.within_limits(random.normal(size=(1, len(waveform.units))))[0]
    t = np.linspace(0, 3, 6_001)
    u = np.asarray(PLAYED(waveform.signal(vector), t))
    assert (
        low <= u.min()
        and u.max() <= 2
        and abs(np.diff(u)).max() <= allowed.slew * t[1] * (1 + 1e-9)
    )
    assert np.sqrt(np.trapezoid(u**2, t) / 3) <= allowed.rms * (1 + 1e-6)
    np.testing.assert_allclose(waveform.at(vector, t), u, atol=1e-5)
    if at_rest:
        np.testing.assert_allclose(u[[0, -1]], max(low, 0), atol=1e-9)


@pytest.mark.parametrize("held", [False, True])
def test_the_gradient_of_an_inputs_penalty(held):
    allowed, random = Allowed(-1.0, 2.0, 3.0, 0.5, True), np.random.default_rng(0)
    waveform = Levels(allowed, 3.0, 0.3) if held else Multisine(allowed, 3.0, range(2, 7), False)
    vector, moves = (
        random.uniform(-0.9, 0.9, len(waveform.units)),
        1e-6 * np.eye(len(waveform.units)),
    )
    above, below = (waveform.penalty(waveform.table(vector + d))[0] for d in (moves, -moves))
    gradient = waveform.pulled_back(waveform.penalty(waveform.table(vector[None]))[1])[0]
    np.testing.assert_allclose(gradient, (above - below) / 2e-6, rtol=1e-5, atol=1e-8)


def test_a_peak_between_nodes_is_seen():
    t = np.sort(np.random.default_rng(0).uniform(0, 3, 12))
    assert grid.highest(t, 2 - (t - 1.4) ** 2) == pytest.approx(2)


@pytest.mark.parametrize(
    ("rig", "options", "message"),
    [
        ({"limits": {}}, {}, "--limit u=LOW:HIGH"),
        ({"start": {}}, {}, "Say where x starts"),
        ({"limits": {"u": (0, 1), "x": (1, 2)}}, {}, "x starts at 0, outside its limits"),
        ({"limits": {"u": (0, 1), "z": (1, 2)}}, {}, "names 'z', which is not one of x, u"),
        ({"limits": {"u": (0, 1), "dt(x, 2)": (0, 1)}}, {}, "higher derivative"),
        ({"limits": {"u": (0, 1), "dt(u)": (0, 1)}}, {}, "give its slew"),
        ({"limits": {"u": (1, 0)}}, {}, "in that order"),
        ({"limits": {"u": (1, 1)}}, {}, "nothing is left to design"),
        ({"limits": {"u": (1, 2)}, "rms": {"u": 0.5}}, {}, "limits of u, 1 to 2, leave no room"),
        ({"slew": {"x": 1}}, {}, "slew names 'x'"),
        ({"band": (0.01, 0.1)}, {}, "holds no multiple of 0.125"),
        ({"band": (0, 9), "samples": 50}, {}, "record frequencies up to 3 only"),
        ({"band": (0, 1), "hold": 1}, {}, "not both"),
        ({"band": (1, 1), "at_rest": True, "limits": {"u": (-1, 1)}}, {}, "too narrow"),
        ({"hold": 1e-9}, {}, "the limit is 50,000"),
        ({"sample_times": 1}, {}, "cannot determine b, k"),
        ({"sensors": ["y"]}, {}, "'y' is no sensor"),
        ({"noise": "much"}, {}, "such as '2%'"),
        ({}, {"criterion": "Z"}, "one of error, A, D, E"),
        ({}, {"aim": "b*z"}, "names 'z'"),
        ({}, {"aim": "b", "known": ["b"]}, "must change smoothly with some unknown"),
        ({}, {"values": {"b": 1}}, "k has none"),
        ({}, {"pooled": True}, "needs a fit"),
    ],
)
def test_bad_rigs_get_a_clear_error(rig, options, message):
    with pytest.raises(ValueError, match=message):
        rig = jid.Rig(8, **{"limits": {"u": (0, 1)}, "start": {"x": 0}} | rig)
        plan(LAG, rig, **{"values": LAGGED} | options)


def test_sample_times_keep_their_spacing_around_the_best_one():
    rig = jid.Rig(10.0, start={"x": 1.0}, sample_times=3, spacing=1.0)
    best = jid.design_run(
        jid.Mechanism("dt(x) = -k*x"), rig, values={"k": 0.5}, key=jax.random.key(0)
    )
    tried = np.linspace(0, 8, 801)[:, None] + np.arange(3)
    expected = tried[np.sum(tried**2 * np.exp(-tried), axis=1).argmax()]
    np.testing.assert_allclose(best.sample_times, expected, atol=0.05)
    with pytest.raises(ValueError, match="room for them all"):
        jid.Rig(10.0, sample_times=12, spacing=1.0)


def test_a_design_from_runs_that_differ_is_for_all_of_them():
    t, random = np.linspace(0, 8, 20), np.random.default_rng(0)
    runs = [
        jid.Samples({"t": t}, {"x": np.exp(-k * t) + random.normal(0, 1e-3, 20)})
        for k in (0.4, 0.6)
    ]
    fit = jid.estimate(jid.Mechanism("dt(x) = -k*x"), runs, per_run=["k"])
    best = jid.design_run(
        fit, jid.Rig(10.0, start={"x": 1.0}, sample_times=1), key=jax.random.key(0)
    )
    assert best.aim_values == pytest.approx([0.5], rel=0.01) and "their mean" in str(best)
