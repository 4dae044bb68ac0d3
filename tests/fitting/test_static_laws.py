"""Laws that hold at each sample, on tables whose rows are anything but smooth."""

import numpy as np
import pytest
from helpers import bounds, coefficients, samples
from scipy.signal import lfilter

import jid


def table(x, y):
    return samples(np.arange(float(len(x))), [x, y])


@pytest.mark.parametrize("wild", [[], [18]])
def test_standards_among_blanks_are_no_outliers(wild):
    x = np.tile([0.0] * 7 + [10.0], 8)
    y = np.random.default_rng(0).normal(1 + 2 * x, 0.1)
    y[wild] = -999
    fit = jid.identify(table(x, y), "y ~ 1 + x")
    assert [each.time for each in fit.outliers] == wild
    assert fit.certified and coefficients(fit)[:, 0] == pytest.approx([1, 2], abs=0.1)


def test_a_far_point_stays_only_if_it_is_on_the_line():
    random = np.random.default_rng(0)
    x = random.uniform(1, 2, 20)
    y, at = random.normal(1 + 2 * x, 0.05), np.arange(20) == 9
    assert not jid.identify(table(np.where(at, 30, x), np.where(at, 61, y)), "y ~ 1 + x").outliers
    assert len(jid.identify(table(np.where(at, 30, x), y), "y ~ 1 + x").outliers) == 1


def test_a_wild_reading_that_makes_a_term_infinite_is_left_out():
    x = np.linspace(1, 3, 100)
    y = np.random.default_rng(0).normal(1 + 2 * np.log(x), 0.01)
    fit = jid.identify(table(np.where(np.arange(100) == 40, -999, x), y), "y ~ 1 + log(x)")
    assert fit.certified and [each.time for each in fit.outliers] == [40]


def test_refine_keeps_the_response_to_a_pulse():
    u = 1.0 * (np.arange(200) % 20 == 7)
    y = np.random.default_rng(0).normal(lfilter([0, 2], [1, -0.2], u), 0.02)
    data = table(u, y)
    fit = jid.refine(jid.identify(data, "y(t + 1) ~ y + x", inputs=["x"]), data)
    assert not fit.outliers and fit.equations[0].standard_errors.max() < 0.02


def test_a_missing_reading_costs_only_its_row():
    random = np.random.default_rng(0)
    x = random.uniform(0, 3, 200)
    y = np.where(random.random(200) < 0.2, np.nan, random.normal(1 + 2 * x, 0.01))
    fit = jid.identify(table(x, y), "y ~ 1 + x")
    assert fit.certified and coefficients(fit)[:, 0] == pytest.approx([1, 2], abs=0.01)


def test_errors_in_proportion_count_in_a_calibration_over_decades():
    x, slopes, errors = 10.0 ** np.arange(-4, 4, 0.5), [], []
    for random in map(np.random.default_rng, range(30)):
        fit = jid.identify(table(x, (1 + 2 * x) * random.normal(1, 0.02, len(x))), "y ~ 1 + x")
        assert (abs(coefficients(fit) - [[1], [2]]) <= bounds(fit)).all()
        slopes.append(coefficients(fit)[1, 0])
        errors.append(fit.equations[0].standard_errors[1])
    assert 2 / 3 < np.std(slopes) / np.median(errors) < 3 / 2


def test_the_advice_adds_no_function_of_the_target():
    x = np.random.default_rng(1).uniform(0, 3, 200)
    fit = jid.identify(table(x, np.random.default_rng(0).normal(np.sqrt(x), 1e-3)), "y ~ 1 + x")
    added = [text.split(" to the terms")[0] for text in fit.advice if text.startswith("Add ")]
    assert added and not any("y" in text for text in added)
