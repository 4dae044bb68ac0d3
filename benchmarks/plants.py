"""Simulated plants that lie outside the search's dictionary, as most real ones do.

Each maps random numbers to a table of one run. Its inputs are called u and w.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.signal import butter, filtfilt, lfilter


def levels(random, count: int, hold: int, low: float, high: float) -> np.ndarray:
    lengths = (hold * random.uniform(0.5, 1.5, 2 * count // hold + 2)).astype(int)
    return np.repeat(random.uniform(low, high, len(lengths)), lengths)[:count]


def smooth(random, count: int, band: float) -> np.ndarray:
    signal = filtfilt(*butter(3, band), random.normal(size=count + 400))[200:-200]
    return signal / signal.std()


def wander(random, count: int, memory: float) -> np.ndarray:
    signal = lfilter([1], [1, -memory], random.normal(size=count))
    return signal / signal.std()


def held(rates: Callable, start, inputs: np.ndarray, step: float, parts: int = 1) -> np.ndarray:
    """`(states, samples)`, by the classical Runge–Kutta method under held inputs."""
    state, path, h = np.array(start, float), [], step / parts
    for u in inputs:
        path.append(state)
        for _ in range(parts):
            slopes = [np.array(rates(*state, u))]
            for share in (0.5, 0.5, 1.0):
                slopes.append(np.array(rates(*state + share * h * slopes[-1], u)))
            state = state + h / 6 * (np.array([1, 2, 2, 1]) @ slopes)
    return np.transpose(path)


def table(random, step: float, noise: float, **columns: np.ndarray) -> pd.DataFrame:
    frame = pd.DataFrame(columns)
    for name in sorted(columns.keys() - {"u", "w"}):
        frame[name] += noise * random.normal(size=len(frame))
    return frame.assign(t=step * np.arange(len(frame), dtype=float))


def overflowing_tanks(random):
    def rates(upper, lower, u):
        between, out = 0.065 * np.sqrt(max(upper, 0)), 0.07 * np.sqrt(max(lower, 0))
        spilt = max(0.06 * u - between, 0) * (upper > 10)
        rise = between - out + 0.6 * spilt
        return 0.06 * u - between - spilt, min(rise, 0) if lower > 10 else rise

    u = 2.8 + smooth(random, 1_000, 0.035)
    level = held(rates, random.uniform(4, 6, 2), u, 4, 2)[1]
    return table(random, 4, 0.02, u=u, y=level + 0.08 * wander(random, 1_000, 0.98))


def battery(random):
    def rates(_, quick, slow, u):
        return -u / 6_000, (0.015 * u - quick) / 12, (0.02 * u - slow) / 200

    u = levels(random, 2_500, 60, -1, 3) * (levels(random, 2_500, 90, 0, 1) > 0.4)
    charge, quick, slow = held(rates, [random.uniform(0.85, 0.95), 0, 0], u, 1)
    voltage = 3.4 + 0.5 * charge + 0.3 * charge**2 - quick - slow - 0.03 * u
    return table(random, 1, 5e-4, u=u, y=voltage)


def two_heaters(random):
    def rates(a, b, first, second, inputs):
        losses = [0.006 * x + 1e-5 * x**2 for x in (a, b)]
        heats = np.array([0.005, 0.003]) * inputs - losses + 0.002 * np.array([b - a, a - b])
        return *heats, (a - first) / 18, (b - second) / 18

    u, w = (levels(random, 1_200, 120, 0, 100) for _ in "uw")
    sensors = held(rates, np.zeros(4), np.c_[u, w], 1)[2:] + random.normal(22, 0.5)
    y, z = (sensor + 0.3 * wander(random, 1_200, 0.99) for sensor in sensors)
    return table(random, 1, 0.15, u=u, w=w, y=y, z=z)


def thick_wall(random):
    u, fades = levels(random, 1_500, 70, 0, 1), np.exp(-1 / np.array([3, 15, 70, 400]))
    modes = [lfilter([0, 1 - fade], [1, -fade], u) for fade in fades]
    return table(random, 1, 0.02, u=u, y=20 + np.array([3, 3, 4, 6]) @ modes)


def motor(random):
    def rates(current, speed, u):
        torque = 2 * current - 0.1 * speed - 1.2 * np.tanh(30 * speed)
        return (u - current - 0.5 * speed) / 0.02, torque / 0.3

    u = levels(random, 2_000, 50, -6, 6)
    return table(random, 0.01, 0.05, u=u, y=held(rates, [0, 0], u, 0.01, 4)[1])


def converter(random):
    def rates(current, voltage, u):
        rise = 24 * u - voltage - 0.3 * current
        return rise if max(current, rise) > 0 else -50 * current, (current - voltage / 4) / 3

    u = levels(random, 1_000, 30, 0.2, 0.7)
    return table(random, 0.4, 0.12, u=u, y=held(rates, [3, 11], u, 0.4, 16)[1])


def reactor(random):
    def rates(left, heat, u):
        reaction = 7.2e10 * np.exp(-1e4 / heat) * left
        cooling = 1 + 0.01 * u * (1 - np.exp(-700 / u))
        return 1 - left - reaction, 200 * reaction + cooling * (350 - heat)

    u = levels(random, 2_000, 40, 96, 106)
    return table(random, 0.1, 3e-4, u=u, y=held(rates, [0.088, 441], u, 0.1, 6)[0])


def hysteresis(random):
    def rates(x, v, force, u):
        return v, u - 0.2 * v - x - force, v * (1 - 0.8 * force * np.sign(v) + 0.3 * abs(force))

    u = 2 * smooth(random, 2_500, 0.12)
    return table(random, 0.25, 0.01, u=u, y=held(rates, np.zeros(3), u, 0.25, 4)[0])


def amplifier(random):
    inner = lfilter(*butter(2, 0.12), u := smooth(random, 3_000, 0.3))
    bent = np.where(inner > 0, np.tanh(1.5 * inner) / 1.5, inner)
    return table(random, 1, 0.003, u=u, y=lfilter(*butter(2, 0.15), bent))


def beam(random):
    u = smooth(random, 2_000, 0.4)
    y = lfilter([0, 0.1, 0.05], [1, -1.85, 0.96], u) + lfilter([0, 0.15, 0.1], [1, -1.3, 0.94], u)
    return table(random, 1, 0.0, u=u, y=y + 0.03 * y.std() * wander(random, 2_000, 0.7))


def drifting_load(random):
    def rates(first, second, inputs):
        return (inputs[0] - first) / 25 + inputs[1], (first - second) / 6

    u = levels(random, 1_200, 60, -1, 1) * random.uniform(0.7, 1.3) + 0.3 * random.normal()
    path = held(rates, u[[0, 0]], np.c_[u, 0.002 * wander(random, 1_200, 0.99)], 1)
    return table(random, 1, 0.01, u=u, y=5 + path[1])


def oven(random):
    u, fades = levels(random, 900, 80, 0, 100), np.exp(-1 / random.uniform([20, 3], [60, 10]))
    late = np.r_[np.zeros(random.integers(1, 8)), np.prod(1 - fades)]
    heat, room = lfilter(late, np.poly(fades), u - u[0]) + u[0], random.uniform(0.3, 1.5)
    return table(random, 1, 0.2, u=u, y=20 + heat / 2 + room * wander(random, 900, 0.995))


def spring_in_gusts(random):
    u, gusts = smooth(random, 1_500, 0.08), random.uniform(0.03, 0.2) * wander(random, 1_500, 0.95)
    path = held(lambda x, v, force: (v, force - x - v / 2), [0, 0], u + gusts, 0.2, 2)
    return table(random, 0.2, 0.01, u=u, y=path[0])


def valve(random):
    u = levels(random, 1_200, 50, 0.1, 1)
    flow = u**2 + 0.03 * wander(random, 1_200, 0.98)
    path = held(lambda x, y, flow: ((flow - x) / 5, (x - y) / 20), u[[0, 0]] ** 2, flow, 1)
    return table(random, 1, 0.01, u=u, y=path[1])


PLANTS = [overflowing_tanks, battery, two_heaters, thick_wall, motor, converter]
PLANTS += [reactor, hysteresis, amplifier, beam, drifting_load, oven, spring_in_gusts, valve]
