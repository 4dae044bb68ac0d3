"""Serial work in a process whose default device, a second CPU, stands for an accelerator."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jid
from jid.runtime.devices import default_device

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2)
HOST, CARD = jax.devices("cpu")
jax.config.update("jax_default_device", CARD)
TIMES, traced_for = np.linspace(0, 1, 60), set()


def spy(x):
    traced_for.add(default_device())
    return x


def on_card(value):
    return jax.device_put(value, CARD)


def check_trace(device):
    assert traced_for == {device}, traced_for
    traced_for.clear()
    # A field that has been traced once would not be called again.
    jax.clear_caches()


def check(result, expected):
    """It was made on the host, is right, and can be combined with an array on the card."""
    check_trace(HOST)
    assert result.devices() == {HOST}
    both = result + on_card(0.0)
    assert both.devices() == {CARD}
    np.testing.assert_allclose(both, expected, rtol=1e-6)


def field(t, x, args):
    rate, key = args
    return -rate * spy(x) + 0 * jax.random.uniform(key)


def setup(start):
    return start, (rate, on_card(jax.random.key(0)))


rate, start, decayed = on_card(2.0), on_card(np.ones(1)), np.exp(-2 * TIMES)
experiment = jid.ODEExperiment(field, "dt(x) ~ x", ("x",), (0, 1), setup=setup, test_functions=2)
system = experiment(start)
check(system.b, -2 * np.asarray(system.G).reshape(system.b.shape))
check(experiment.simulate(start, 60).variables["x"], decayed)

functions = {"spy": eqx.Partial(lambda gain, x: gain * spy(x), on_card(1.0))}
mechanism = jid.Mechanism("dt(x) = -k*spy(x)", functions=functions)
check(mechanism.simulate({"k": rate, "x(0)": 1.0}, on_card(TIMES))["x"], decayed)
traced = jax.jit(lambda k: mechanism.simulate({"k": k, "x(0)": 1.0}, TIMES[:2])["x"])
assert jax.eval_shape(traced, jnp.ones(())).shape == (2,)
check_trace(CARD)

noisy = decayed + 1e-3 * np.random.default_rng(0).normal(size=60)
data = jid.Samples({"t": on_card(TIMES)}, {"x": on_card(noisy)})
fit = jid.identify(data, "dt(x) ~ spy(x)", functions=functions)
traced_for.clear()
assert jid.refine(fit, data, functions=functions).refined
check_trace(HOST)
assert jid.estimate(mechanism, data, key=on_card(jax.random.key(0))).certified
check_trace(HOST)
assert default_device() == CARD
