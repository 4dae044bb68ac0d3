"""The signs by which a residual is told from noise, on series whose kind is known."""

import numpy as np
import pytest
from scipy.signal import butter, lfilter

from jid.shooting.spectrum import band_edge, follows, has_noisy_tail

COUNT = 800


def noises(numerator, denominator, draws=50):
    return lfilter(numerator, denominator, np.random.default_rng(0).normal(size=(draws, COUNT)))


@pytest.mark.parametrize(
    ("series", "share"),
    [
        (noises([1], [1]), 0.0),
        (noises([1], [1, -0.7]), 1.0),
        (noises(*butter(4, 0.03)), 0.0),
        (noises([1], [1]) + 20 * np.exp(-np.arange(COUNT) / 10), 0.0),
    ],
    ids=["white", "correlated", "filtered", "one transient"],
)
def test_only_noise_has_a_gentle_tail_along_the_whole_record(series, share):
    assert np.mean([has_noisy_tail(each, 40) for each in series]) == pytest.approx(share, abs=0.05)


@pytest.mark.parametrize(("size", "share"), [(0.0, 0.0), (2.0, 1.0)])
def test_a_fast_lag_follows_the_steps_of_an_input(size, share):
    steps = np.sign(np.sin(np.arange(COUNT) / 15))
    lag = size * lfilter([1, -1], [1, -0.8], steps)
    found = [follows(each + lag, steps[:, None]) for each in noises([1], [1, -0.7])]
    assert np.mean(found) == pytest.approx(share, abs=0.05)


def test_a_band_ends_at_the_second_harmonic():
    assert band_edge(np.cos(np.pi * 30 * (np.arange(COUNT) + 0.5) / COUNT)) == 60
