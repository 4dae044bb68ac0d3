"""Results keep their meaning: through names of any kind, files, pickles and JAX's own formats."""

import io
import json
import pickle
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sympy

import jid

STORED = Path(__file__).parents[1] / "stored"
T = np.linspace(0, 5, 201)
X = 2 / (1 + 19 * np.exp(-2 * T))


def logistic(formula="dt(x) ~ x + square(x)", axis="t", name="x", scale=1.0, **options):
    options.setdefault("functions", {"square": lambda x: x * x})
    return jid.identify(jid.Samples({axis: T}, {name: scale * X}), formula, **options)


@pytest.mark.parametrize(
    ("axis", "variable", "function"),
    [("t", "x", "drag"), ("t", "x", "dt2"), ("depth", "x", "dv"), ("t", "pi", "abs")],
)
def test_any_name_keeps_its_meaning(axis, variable, function, tmp_path):
    functions = {function: lambda x: x * x}
    formula = f"d{axis}({variable}) ~ 1 + {function}({variable}) + {variable} + {axis}"
    fit = logistic(formula, axis, variable, functions=functions, select=True)
    assert fit.certified and not fit.advice
    fit.save(tmp_path / "fit.json")
    for each in (fit, jid.Fit.load(tmp_path / "fit.json")):
        (equation,), x = each.to_sympy(), sympy.Function(variable)(sympy.Symbol(axis))
        assert equation.lhs == x.diff(sympy.Symbol(axis))
        assert sympy.nsimplify(equation.rhs, tolerance=1e-5) == 2 * x - sympy.Function(function)(x)
        assert rf"\operatorname{{{function.rstrip('2')}}}" in each.to_latex()
        rate = jid.Model(each, functions).field(0.0, jnp.array([3.0]), None)
        np.testing.assert_allclose(rate, [2 * 3 - 3**2], rtol=1e-5)
    np.testing.assert_array_equal(jid.Model(fit).field(0.0, jnp.array([3.0]), None), rate)
    with pytest.raises(ValueError, match=f"Unknown function '{function}'"):
        jid.Model.load(tmp_path / "fit.json")


def test_a_file_states_names_only_where_its_terms_do_not_tell_them():
    assert list(logistic().to_dict()) == ["format", "equations"]
    stated = logistic("dt(x) ~ x + dv(x)", functions={"dv": jnp.square}).to_dict()
    assert (stated["axes"], stated["functions"]) == (["t"], ["dv"])
    with pytest.raises(ValueError, match="damaged"):
        jid.Fit.from_dict(stated | {"axes": "t"})


def test_a_file_that_states_no_names_opens_whatever_its_functions(tmp_path):
    content = json.loads((STORED / "format_1.json").read_text())
    content["equations"][0]["terms"][2:] = ["dv(q)", "dt2(q, f)", "log(q, 3)"]
    (tmp_path / "old.json").write_text(json.dumps(content))
    assert jid.Fit.load(tmp_path / "old.json").to_dict() == content
    functions = {"dv": jnp.sin, "dt2": jnp.multiply, "log": jnp.add}
    assert jid.Model.load(tmp_path / "old.json", functions=functions).states == ("q", "dt(q)")


def test_a_wrong_option_names_the_call():
    with pytest.raises(TypeError, match=r"identify\(\) got an unexpected keyword argument 'nois'"):
        logistic(nois=0.1)
    with pytest.raises(TypeError, match="test does not apply to Samples"):
        logistic(test="x")


def test_advice_waits_until_it_is_read_and_is_written_once():
    calls = []
    fit = jid.Fit(logistic().equations, lambda: calls.append(1) or ["Measure more."])
    assert not calls
    assert fit.advice == pickle.loads(pickle.dumps(fit)).advice == ["Measure more."]
    assert calls == [1]


def powers(exponent):
    """An experiment in a local function. With the exponent 1, no input identifies it."""

    def experiment(x):
        G = jnp.stack([x, x**exponent], axis=1)
        return jid.LinearSystem(G, G @ jnp.array([2.0, -1.0]))

    return experiment


def fit(other):
    return logistic(functions={"square": jnp.sin if other else lambda x: x * x})


def system(other):
    data, functions = jid.Samples({"t": T}, {"x": X + other}), {"square": lambda x: x * x}
    return jid.assemble(data, "dt(x) ~ x + square(x)", functions=functions, test_functions=12)


SAMPLER, KEY = jid.Gaussian(np.zeros(4)), jax.random.key(0)
RESULTS = {
    "Fit": fit,
    "Equation": lambda other: fit(other).equations[0],
    "Model": lambda other: jid.Model(logistic(scale=1 + other), {"square": lambda x: x * x}),
    "Samples": lambda other: jid.Samples({"t": T}, {"x": X + other}),
    "LinearSystem": system,
    "Recovery": lambda other: jid.recover(system(other)),
    "Certificate": lambda other: jid.recover(system(other)).certificate,
    "Study": lambda other: jid.monte_carlo(powers(2 - other), SAMPLER, 8, key=KEY),
    "Shots": lambda other: jid.Shots(2, (1 + other, 3), 3, bool(other)),
    "Design": lambda other: jid.design(
        powers(2 - other), jnp.arange(4.0), key=KEY, steps=2, starts=2
    ),
}


def assert_same(found, expected):
    assert type(found) is type(expected)
    leaves = (jax.tree.leaves(eqx.filter(tree, eqx.is_array_like)) for tree in (found, expected))
    for new, old in zip(*leaves, strict=True):
        assert type(new) is type(old)
        np.testing.assert_array_equal(new, old)
    for name in ("verdict", "reason"):
        assert repr(getattr(found, name, None)) == repr(getattr(expected, name, None))


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_survives_pickle_and_equinox(name):
    result, like = RESULTS[name](0), RESULTS[name](1)
    for each in (result, like):
        copy = pickle.loads(pickle.dumps(each))
        assert_same(copy, each)
        assert name not in ("Fit", "Equation", "Study", "Design") or str(copy) == str(each)

    file = io.BytesIO()
    eqx.tree_serialise_leaves(file, result)
    file.seek(0)
    loaded = eqx.tree_deserialise_leaves(file, like)
    assert_same(loaded, result)
    if name == "Fit":
        assert like.advice and str(loaded) == str(result)
    if name == "Study":
        assert like.verdict != loaded.verdict
        assert pickle.loads(pickle.dumps(result)).diagnose(jnp.ones(4)) == jid.Diagnosis.UNLUCKY


def test_a_recovery_goes_through_jax_export():
    x = jnp.arange(1.0, 5.0)
    exported = jax.export.export(jax.jit(lambda x: jid.recover(powers(2)(x))))(x)
    recovery = jax.export.deserialize(exported.serialize()).call(2 * x)
    assert isinstance(recovery, jid.Recovery) and recovery.certificate.certified
    np.testing.assert_allclose(recovery.coefficients, [2, -1])


def test_a_study_is_saved_as_in_format_1(tmp_path):
    jid.monte_carlo(powers(2), SAMPLER, 8, key=KEY).save(tmp_path / "study.npz")
    with np.load(STORED / "study_1.npz") as old, np.load(tmp_path / "study.npz") as new:
        assert set(new) == set(old)
        for name in old:
            assert (new[name].shape, new[name].dtype) == (old[name].shape, old[name].dtype)
            if old[name].dtype.kind != "f":
                np.testing.assert_array_equal(new[name], old[name])
        for name in ("input", "coefficients", "mean", "singular_values"):
            np.testing.assert_allclose(new[name], old[name], rtol=1e-12)
