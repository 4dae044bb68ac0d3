"""The stiff step: its order, and its derivatives where the solution is known."""

import numpy as np
import pytest

import jid
from jid.integrate.stepping import Control, Steps, march

# Its solution is x = sin(w t) + x(0) exp(−k t) and y = x², however large k is.
MODEL = jid.Mechanism(["pull = w*cos(w*t) - k*(x - sin(w*t))", "dt(x) = pull", "dt(y) = 2*x*pull"])
T = np.linspace(0, 2, 5)


def marched(k, control):
    steps = Steps(T[None], np.diff(T, append=2)[None], np.zeros((1, 5, 0, 4)), np.zeros((1, 5, 2)))
    return march(
        MODEL.field, steps, np.zeros(1, int), np.ones((1, 2)), np.array([[1.5, k]]), control
    )


def exact(k):
    x = np.sin(1.5 * T) + np.exp(-k * T)
    return np.column_stack([x, np.exp(-k * T), 0 * T, T * np.cos(1.5 * T), -T * np.exp(-k * T)])


def test_it_has_order_five_for_the_state_and_its_derivatives():
    runs = (marched(1.0, Control(1.0, np.ones(2), "stiff", substeps=n)) for n in (8, 16))
    coarse, fine = (abs(run.sensors[0, :, 0] - exact(1.0)).max() for run in runs)
    assert np.log2(coarse / fine) == pytest.approx(5, abs=0.5)


def test_stiffness_costs_few_steps():
    """An explicit method would take sixty million."""
    run = marched(1e8, Control(1e-7, np.full(2, 1e-10), "stiff", spare=2_000, pace=0))
    np.testing.assert_allclose(run.sensors[0, :, 0], exact(1e8), atol=1e-6)
    np.testing.assert_allclose(run.sensors[0, :, 1, 0], exact(1e8)[:, 0] ** 2, atol=1e-5)
