"""Records on which a plain descent goes astray, or stalls."""

import numpy as np

import jid
from jid.shooting.conditions import Conditions
from jid.shooting.likelihood import STAGES, MultipleShooting
from jid.shooting.problem import Problem
from jid.shooting.schedule import Table
from jid.shooting.search import StartSearch


def test_the_frequency_of_a_long_forcing_is_found_on_its_first_cycles():
    t = np.linspace(0, 500, 2000)
    x = 1.6 * np.exp(-t) + 0.2 * np.sin(3 * t) - 0.6 * np.cos(3 * t)
    data = jid.Samples({"t": t}, {"x": x + 0.01 * np.random.default_rng(0).normal(size=t.size)})
    fit = jid.estimate(jid.Mechanism("dt(x) = -a*x + b*sin(w*t)"), data)
    assert abs(abs(fit.values["w"]) - 3) < 4 * fit.standard_errors["w"] < 1e-3


def test_a_descent_that_stalls_at_a_jump_ends_if_little_was_left_to_gain():
    t, random = np.linspace(0, 12, 6_000), np.random.default_rng(0)
    x, field = 8 * np.exp(-0.3 * t), jid.Mechanism("dt(x) = -k*x", {"y": "x + (x > 3)"}).field
    for noise in 0.3 * random.normal(size=(2, t.size)):
        problem = Problem.of(field, [Table(t, {"y": x + (x > 2.5) + noise})], Conditions())
        start = StartSearch(problem, random).start(np.array([0.3, 8.0]), 0.0)
        start = start._replace(levels=start.levels.learned(noise[:, None]))
        fit = MultipleShooting(start, whole=True).run(STAGES[-1:])
        np.testing.assert_allclose(fit.point, [0.3, 8.0], rtol=0.1)
