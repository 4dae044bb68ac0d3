"""The driver on fixed steps: its states, sensitivities and their gradients, against formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jid
from jid.integrate.fixed import FixedSteps, ModelStepper, Recall, march
from jid.runtime.vector.primitive import vectorised


def field_of(formula):
    t = np.arange(200) / 10
    data = jid.Samples({"t": t}, {"x": np.sin(t)})
    return jid.Model(jid.identify(data, formula)).field


def run(stepper, steps, start, value):
    """The sensor, and its derivatives by the start and by the only parameter."""
    depth = steps.recall.depth if steps.recall else 0
    seeds = stepper.memory(jnp.eye(1, 2), depth), (jnp.array([0.0, 1.0]),)
    course = march(stepper, stepper.memory(start[None], depth), steps, (value,), seeds)
    return course.readings[:, 0], course.slopes[:, 0]


def steps_of(field, nodes):
    """Two steps of no length end them."""
    times = np.pad(nodes, (0, 1), "edge")
    lengths = np.diff(times, append=times[-1])
    return FixedSteps(times, lengths, {}, Recall.of(field, times, lengths))


@pytest.mark.parametrize(("method", "within"), [("classical", 1e-12), ("stiff", 5e-3)])
def test_a_delayed_state_has_the_sensitivities_of_the_method_of_steps(method, within):
    field = field_of("dt(x) ~ x(t - 1)")
    steps = steps_of(field, np.r_[np.linspace(0, 1, 14), np.linspace(1, 2, 21)[1:], 2.05])
    t = steps.times
    late, later = (t - 1).clip(min=0), (t - 2).clip(min=0)
    x, slopes = run(ModelStepper(field, method), steps, jnp.array(2.0), jnp.array(-0.7))
    unit = 1 - 0.7 * t + (0.7 * late) ** 2 / 2 - (0.7 * later) ** 3 / 6
    by_rate = 2 * (t - 0.7 * late**2 + 0.49 * later**3 / 2)
    np.testing.assert_allclose(np.c_[x, slopes], np.c_[2 * unit, unit, by_rate], atol=within)


def test_a_batch_of_maps_has_gradients_of_its_sensitivities():
    field = field_of("x(t + 0.1) ~ x(t - 0.1)")
    steps = steps_of(field, np.arange(8) / 10)

    @vectorised
    def gradient(start, value):
        return jax.grad(lambda *x: run(ModelStepper(field), steps, *x)[1][-1, 1], (0, 1))(
            start, value
        )

    # After seven steps x = start * value**4.
    starts, values = np.array([1.0, 2.0, 3.0]), np.array([0.5, -0.9, 1.1])
    found = jax.jit(jax.vmap(gradient))(starts, values)
    np.testing.assert_allclose(found, [4 * values**3, 12 * starts * values**2], rtol=1e-12)


def test_a_late_ramp_gives_the_derivative_by_its_lag():
    field = jid.Mechanism("dt(x) = u(t - lag)", inputs=["u"]).field
    t = np.linspace(0, 1, 6)
    ramp = np.c_[3 * (t - 0.4).clip(min=0), 3.0 * (t > 0.39)]
    steps = FixedSteps(t, np.diff(t, append=1.0), {field.forcings[0]: ramp})
    _, slopes = run(ModelStepper(field), steps, jnp.array(0.0), jnp.array(0.4))
    np.testing.assert_allclose(slopes[:, 1], -ramp[:, 0], atol=1e-14)
