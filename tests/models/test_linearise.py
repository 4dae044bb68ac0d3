"""A linearisation has the frequency response that the equations give by hand."""

import numpy as np
import pytest

import jid

FREQUENCIES = np.array([0.05, 0.3, 0.9])


def stated(target, law):
    """A fit with exactly these coefficients."""
    count = len(law)
    equation = {"target": target, "terms": list(law), "coefficients": list(law.values())}
    equation |= {"error_bounds": [0.0] * count, "rank": count, "status": "certified"}
    equation |= {"relations": [], "residual": 0.0}
    variables = {"axes": ["t"], "variables": ["x", "u"], "functions": []}
    return jid.Fit.from_dict({"format": 1, **variables, "equations": [equation]})


def assert_response(system, points, expected):
    A, B, C, D = system.A, system.B, system.C, system.D
    found = [(C @ np.linalg.solve(s * np.eye(len(A)) - A, B) + D).item() for s in points]
    np.testing.assert_allclose(found, expected(points), rtol=1e-6)


@pytest.mark.parametrize(
    ("target", "law", "expected"),
    [
        ("u", {"dt(x, 2)": 2.0, "dt(x)": 0.4, "x": 8.0}, lambda s: 1 / (2 * s**2 + 0.4 * s + 8)),
        (
            "dt(x, 2)",
            {"x": -2.0, "dt(x)": -3.0, "u": 1.0, "dt(u)": 5.0, "dt(u, 2)": 0.5},
            lambda s: (0.5 * s**2 + 5 * s + 1) / (s**2 + 3 * s + 2),
        ),
        (
            "dt(x)",
            {"x(t - 0.5)": -1.0, "u(t - 1)": 2.0},
            lambda s: 2 * np.exp(-s) / (s + np.exp(-s / 2)),
        ),
    ],
)
def test_odes(target, law, expected):
    assert_response(stated(target, law).linearise(), 1j * FREQUENCIES, expected)


def test_an_operating_point():
    model = jid.Model(stated("dt(x)", {"x^3": -1.0, "x*u": 2.0}))
    system = model.linearise({"x": 2.0}, {"u": 1.5})
    assert_response(system, 1j * FREQUENCIES, lambda s: 4 / (s + 12 - 3))
    assert "Poles" not in str(model.fit)
    with pytest.raises(ValueError, match="may name: x"):
        model.linearise({"y": 1.0})


def test_a_law_in_discrete_time():
    fit = stated("x(t + 0.1)", {"x": 0.9, "x(t - 0.1)": -0.2, "u(t + 0.1)": 0.5, "u(t - 0.2)": 1.0})
    system = fit.linearise()
    assert system.dt == pytest.approx(0.1)
    points = np.exp(1j * FREQUENCIES)
    assert_response(system, points, lambda z: (0.5 + z**-3) / (1 - 0.9 / z + 0.2 / z**2))
    assert "Poles in z:     0.5, 0.4\n" in str(fit) and "5 from u to x" in str(fit)
    assert f"Time constants: {0.1 / np.log(2):.4g}, " in str(fit)


def test_the_report_of_a_linear_model():
    lines = str(stated("dt(x, 2)", {"1": 7.0, "x": -5.0, "dt(x)": -2.0, "u(t - 3)": 10.0}))
    assert lines.splitlines()[-4:] == [
        "Poles:          -1 ± 2i",
        "Time constants: 1",
        "Periods:        3.142",
        "Steady gain:    2 from u to x",
    ]
    assert "does not settle" in str(stated("dt(x, 2)", {"dt(x)": -2.0, "u": 1.0}))
