"""Seeded systems, each recorded with one kind of error that laboratories really have."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import random_systems
from scipy import signal
from scipy.integrate import solve_ivp
from scipy.interpolate import CubicSpline

DICTIONARIES = [(1, 1), (1, 1), (1, 2), (2, 1), (2, 1), (2, 2), (3, 1), (3, 2)]
SERIES = (
    *("white", "correlated", "pink", "filtered", "smoothed", "drift", "quantised", "counts"),
    *("outliers", "gaps", "noisy input", "held input", "disturbance", "missing term"),
    *("fixed steps", "default tolerance"),
)
FIELDS = ("field, white", "field, correlated", "field, drift", "field, quantised")
TIMINGS = (
    "late channel",
    "difference",
    "lagging sensor",
    "controller",
    "wrong delay",
    "feedthrough",
)
OTHERS = ("running total", "short", "broadband")
SHAPES = ("steps", "ramps", "pulses", "switching", "kick")
CORNERED = tuple(f"missing term, {shape}" for shape in SHAPES)
LOGGED = ("rounded stamps", "saturated", *CORNERED)
KINDS = ("mixed", *SERIES, *FIELDS, *TIMINGS, *OTHERS, *LOGGED)
# Steps of the simulation to one of the samples.
_FINE = 4
_STEPS, _RAMPS, _PULSES, _SWITCHING, _KICK = CORNERED
_DRIVEN = ("noisy input", "held input", *CORNERED)


class Case(NamedTuple):
    """`truth` has a row for each term of the formula, and a column for each target."""

    kind: str
    axes: dict
    variables: dict
    formula: str
    truth: np.ndarray
    options: dict
    settings: dict


def cases(kind: str, seed: int) -> Iterator[Case]:
    return filter(None, (attempt(kind, seed, index) for index in itertools.count()))


def attempt(kind: str, seed: int, index: int) -> Case | None:
    """None if the system that was drawn gives no usable record."""
    if kind == "mixed":
        found = random_systems.attempt(np.random.default_rng([seed, index]))
        return found and from_mixed(found)
    random = np.random.default_rng([seed, KINDS.index(kind), index])
    with np.errstate(all="ignore"):
        if kind in FIELDS:
            return _field(kind, random)
        if kind == "broadband":
            return _broadband(random)
        return (_series if kind in (*SERIES, *LOGGED) else _mistimed)(kind, random)


def from_mixed(case: random_systems.Case) -> Case:
    variables = {f"x{index}": values for index, values in enumerate(case.states)}
    formula = random_systems.formula(len(case.states), case.degree)
    return Case("mixed", {"t": case.times}, variables, formula, case.truth, {}, case.settings)


def _series(kind: str, random: np.random.Generator) -> Case | None:
    states, degree = DICTIONARIES[random.integers(len(DICTIONARIES))]
    powers = random_systems.exponents(states, degree)
    truth, start = random_systems.coefficients(random, powers), 1.5 * random.normal(size=states)
    times = np.linspace(0, random.choice([5.0, 10.0, 30.0]), random.choice([301, 1_001, 2_001]))
    noise, gains = random.choice([1e-4, 1e-3, 1e-2, 3e-2]), random.normal(size=states)
    rates, phases = random.uniform(0.3, 3, 5), random.uniform(0, 6, 5)
    if kind not in _DRIVEN:
        gains = np.zeros(states)
    # On a linear system, the error of fixed steps is itself a solution.
    if kind == "fixed steps" and not truth[powers.sum(axis=1) > 1].any():
        return None
    extra, size = np.bincount(random.integers(states, size=degree + 1), minlength=states), 0.0
    if kind.startswith("missing term"):
        size = random.choice([-1, 1]) * 10 ** random.uniform(-3.5, -1)

    levels = random.normal(size=random.choice([3, 5, 9])) if kind in LOGGED else np.zeros(0)
    if kind == _SWITCHING:
        levels = random.choice([-1.0, 1.0], len(times) // random.choice([3, 7, 12]))
    width = times[1] * (2 + phases[0]) if kind == _KICK else np.inf

    def drive(t):
        if kind == _KICK:
            return np.exp(-(((t - times[-1] * rates[0] / 5) / width) ** 2)) / width
        if kind == _PULSES:
            return 3.0 * (np.arange(len(t)) % (len(t) // len(levels)) < 4)
        if kind in (_STEPS, _SWITCHING):
            return levels[np.arange(len(t)) * len(levels) // len(t)]
        if kind == _RAMPS:
            return np.interp(t, np.linspace(0, times[-1], len(levels)), levels)
        return 0.4 * np.sin(np.multiply.outer(t, rates) + phases).sum(axis=-1)

    def field(y, push):
        return np.prod(y**powers, axis=1) @ truth + push + size * np.prod(y**extra)

    if kind in ("held input", "disturbance", "fixed steps", _STEPS, _PULSES, _SWITCHING):
        kicks = noise * random.normal(size=(len(times), states)) / np.sqrt(times[1])
        pushes = kicks if kind == "disturbance" else np.outer(drive(times), gains)
        clean = stepped(field, start, times[1], pushes)
    else:
        tight = {"method": "DOP853", "rtol": 1e-10, "atol": 1e-12, "max_step": width}

        def escapes(_, y):
            return 50 - np.abs(y).max()

        escapes.terminal = True
        clean = solve_ivp(
            lambda t, y: field(y, gains * drive(t) if gains.any() else 0.0),
            (0, times[-1]),
            start,
            t_eval=times,
            events=escapes,
            **({} if kind == "default tolerance" else tight),
        ).y
    if np.shape(clean) != (states, len(times)) or not np.abs(clean).max() < 50:
        return None
    spread = clean.std(axis=1, keepdims=True)
    if spread.min() < 0.02 or (times[1] * np.abs(np.gradient(clean, times, axis=1)) > spread).any():
        return None
    if kind in ("fixed steps", "default tolerance") or (
        kind == "held input" and random.random() < 0.5
    ):
        noise = 0.0
    if kind.startswith("missing term"):
        # The term leaves from three to a hundred times the residual that the noise does.
        noise = _equal_noise(clean, powers, size, extra, times, drive(times) * gains.any())
        noise /= np.exp(random.uniform(*np.log([3, 100])))
        if not 1e-7 < noise < 0.03:
            return None
    measured, options = _spoiled(kind, clean, noise * spread, random), {}
    variables = {f"x{index}": values for index, values in enumerate(measured)}
    formula = random_systems.formula(states, degree)
    if kind == "counts":
        # A count is a shifted and scaled state, so this is what the counter would show, undone.
        unit, low = spread * noise * 3, clean.min(axis=1, keepdims=True) - spread
        counted = low + unit**2 / spread * random.poisson((clean - low) * spread / unit**2)
        variables = dict(zip(variables, counted, strict=True))
    if kind in _DRIVEN:
        blur = random.choice([0.01, 0.05])
        blur = blur if kind == "noisy input" else 0.0
        variables["u"] = drive(times) + blur * random.normal(size=len(times))
        formula, truth = f"{formula} + u", np.r_[truth, gains[None]]
        options = {"inputs": ["u"]} if kind == "held input" else {}
    settings = {"samples": len(times), "noise": float(noise), "terms": len(truth), "end": times[-1]}
    if kind == "rounded stamps":
        unit = times[1] / np.exp(random.uniform(0, np.log(30)))
        times = unit * np.floor(times / unit + random.random())
    return Case(kind, {"t": times}, variables, formula, truth, options, settings)


def _mistimed(kind: str, random: np.random.Generator) -> Case | None:
    """Records that are made on a finer grid than they are sampled on."""
    driven = kind in ("controller", "wrong delay", "feedthrough")
    choices = DICTIONARIES[3:] if kind in TIMINGS and not driven else DICTIONARIES[:6]
    states, degree = choices[random.integers(len(choices))] if kind != "short" else (1, 1)
    powers = random_systems.exponents(states, degree)
    truth, start = random_systems.coefficients(random, powers), 1.5 * random.normal(size=states)
    count = random.integers(8, 15) if kind == "short" else random.choice([101, 301, 601])
    times = np.linspace(0, random.choice([5.0, 10.0, 30.0]), count)
    noise, gains = random.choice([1e-4, 1e-3, 1e-2, 3e-2]), driven * random.normal(size=states)
    rates, phases = random.uniform(0.3, 3, 5), random.uniform(0, 6, 5)
    step, share, steps = times[1], random.uniform(0.2, 1), random.integers(2, 6)
    late, levels = random.choice([-1, 1]) * share * step, random.normal(size=6)
    feedback, integral = np.sign(gains[0]) * random.uniform([0.3, 0], [2, 1]), 0.0

    def drive(t):
        if kind != "wrong delay":
            return levels[np.minimum(np.round(t / step).astype(int) * 6 // count, 5)]
        return 0.4 * np.sin(np.multiply.outer(t, rates) + phases).sum(axis=-1)

    def field(y, push):
        return np.prod(y**powers, axis=1) @ truth + gains * push

    pieces, u, delay = [start[:, None]], drive(times), steps * step + late
    for k, t in enumerate(times):
        if kind == "controller":
            miss = u[k] - pieces[-1][0, -1]
            integral += step * miss
            u[k] = feedback @ [miss, integral]
        middles = t + step * (np.arange(_FINE + 1) + 0.5) / _FINE
        pushes = drive(middles - delay) if kind == "wrong delay" else np.full(_FINE + 1, u[k])
        pieces.append(stepped(field, pieces[-1][:, -1], step / _FINE, pushes)[:, 1:])
        if not np.abs(pieces[-1]).max() < 50:
            return None
    fine = np.hstack(pieces)
    clean, curve = (
        fine[:, :-1:_FINE],
        CubicSpline(np.arange(fine.shape[1]) * step / _FINE, fine[-1]),
    )
    spread = clean.std(axis=1, keepdims=True)
    if spread.min() < 0.02 or (step * np.abs(np.gradient(clean, times, axis=1)) > spread).any():
        return None
    if kind == "late channel":
        clean[-1] = curve(times - late)
    if kind == "difference":
        clean[-1] = (curve.antiderivative()(times) - curve.antiderivative()(times - step)) / step
    if kind == "lagging sensor":
        sensed = signal.lsim(([1], [share * step, 1]), fine[-1] - fine[-1, 0], curve.x)[1]
        clean[-1] = fine[-1, 0] + sensed[:-1:_FINE]
    if kind == "feedthrough":
        clean[-1] += random.uniform(0.03, 0.3) * spread[-1] * u
    errors = noise * spread * random.normal(size=clean.shape)
    if kind == "running total":
        errors = 3 * errors.cumsum(axis=1) / np.sqrt(count)
    variables = {f"x{index}": values for index, values in enumerate(clean + errors)}
    formula = random_systems.formula(states, degree)
    if driven:
        formula += f" + u(t - {steps * step:.17g})" if kind == "wrong delay" else " + u"
        variables["u"], truth = u, np.r_[truth, gains[None]]
    settings = {"samples": int(count), "noise": float(noise), "terms": len(truth), "end": times[-1]}
    return Case(kind, {"t": times}, variables, formula, truth, {}, settings)


def _broadband(random: np.random.Generator) -> Case:
    """A spring in its steady response to a force that has as few as three samples to a cycle."""
    times, noise = np.arange(float(random.choice([500, 2_000]))), random.choice([1e-4, 1e-3, 1e-2])
    stiffness, damping = random.uniform([0.1, 0.03], [1, 0.3])
    rates = np.sort(random.uniform(0, random.uniform(1.2, 2.1), 200))
    waves = np.exp(1j * (np.outer(times, rates) + random.uniform(0, 2 * np.pi, 200)))
    clean = np.array([waves / (stiffness - rates**2 + 1j * damping * rates), waves]).imag.sum(
        axis=2
    )
    x, u = clean + noise * clean.std(axis=1, keepdims=True) * random.normal(size=clean.shape)
    formula, truth = "dt(x, 2) ~ x + dt(x) + u + x^3", np.array([[-stiffness, -damping, 1, 0]]).T
    settings = {"samples": len(times), "noise": float(noise), "fastest": float(rates[-1])}
    return Case("broadband", {"t": times}, {"x": x, "u": u}, formula, truth, {}, settings)


def stepped(field, start: np.ndarray, step: float, pushes: np.ndarray) -> np.ndarray:
    """The classical Runge–Kutta method at the step of the samples, with each push held."""
    path = [start]
    for push in pushes[:-1]:
        y = path[-1]
        a = field(y, push)
        b = field(y + step / 2 * a, push)
        c = field(y + step / 2 * b, push)
        path.append(y + step / 6 * (a + 2 * b + 2 * c + field(y + step * c, push)))
        if not np.abs(path[-1]).max() < 50:
            break
    return np.array(path).T


def _equal_noise(clean, powers, size, extra, times, u) -> float:
    """The relative noise that leaves as much residual as the term, under the paper's 50 sines."""
    k = np.arange(1, 51)[:, None] * np.pi / times[-1]
    sines = np.sin(k * times)
    G = sines @ np.c_[np.prod(clean.T[:, None] ** powers, axis=2), u]
    term = size * sines @ np.prod(clean.T**extra, axis=1)
    left = term - G @ np.linalg.lstsq(G, term)[0]
    return np.linalg.norm(left) / (clean.std(axis=1).max() * np.sqrt(len(times) / 2 * np.sum(k**2)))


def _spoiled(kind: str, clean: np.ndarray, sizes: np.ndarray, random) -> np.ndarray:
    white, progress = random.normal(size=clean.shape), np.linspace(0, 1, clean.shape[-1])
    noisy = clean + sizes * white
    if kind.endswith("correlated"):
        memory = random.choice([0.5, 0.8, 0.95] if kind == "correlated" else [0.3, 0.6])
        white[..., 0] /= np.sqrt(1 - memory**2)
        return clean + sizes * signal.lfilter([np.sqrt(1 - memory**2)], [1, -memory], white)
    if kind == "pink":
        spectrum = np.fft.rfft(white, 2 * len(progress))
        pink = np.fft.irfft(spectrum / np.sqrt(1 + np.arange(spectrum.shape[1])))[
            :, : len(progress)
        ]
        return clean + sizes * pink / pink.std(axis=1, keepdims=True)
    if kind == "filtered":
        return signal.filtfilt(
            *signal.butter(random.choice([2, 4]), random.choice([0.05, 0.1, 0.3])), noisy
        )
    if kind == "smoothed":
        return signal.savgol_filter(noisy, random.choice([7, 15, 31]), 3)
    if kind.endswith("drift"):
        shapes = (
            progress,
            progress**2,
            np.exp(-3 * progress),
            np.sin(random.uniform(2, 6) * progress),
        )
        amounts = random.choice([0.5, 1.0, 2.0, 10.0]) * random.choice([-1, 1], sizes.shape)
        return noisy + sizes * amounts * shapes[random.integers(len(shapes))]
    if kind.endswith("quantised"):
        step = np.ptp(clean, axis=1, keepdims=True) / random.choice([16, 64, 256, 4_096])
        step = np.ptp(clean) / random.choice([4, 8, 16, 64]) if kind in FIELDS else step
        return step * np.round((noisy if random.random() < 0.5 else clean) / step)
    if kind == "outliers":
        return noisy + 20 * sizes * white * (random.random(clean.shape) < 0.005)
    if kind == "saturated":
        return np.minimum(noisy, np.quantile(noisy, random.uniform(0.7, 0.98), 1, keepdims=True))
    if kind == "gaps":
        lost = (random.random(clean.shape) < 0.05) | (np.abs(progress - random.random()) < 0.05)
        return np.where(lost, np.nan, noisy)
    return noisy


def _field(kind: str, random: np.random.Generator) -> Case:
    """Advection, diffusion and decay from a random start, mode by mode."""
    x, t = np.linspace(0, 2 * np.pi, random.choice([64, 128])), np.linspace(0, 2, 80)
    decay, speed, diffusion = random.uniform([-0.5, -1, 0.01], [0.2, 1, 0.1])
    k = np.arange(1, 7)
    starts = random.normal(size=(6, 2)) @ [1, 1j] / k
    rates = decay + 1j * k * speed - diffusion * k**2
    u = (np.exp(1j * np.outer(x, k)) @ (starts[:, None] * np.exp(np.outer(rates, t)))).real
    noise = random.choice([1e-4, 1e-2, 1e-1])
    variables = {"u": _spoiled(kind, u, np.full((1, 1), noise * u.std()), random)}
    formula = "dt(u) ~ u + dx(u) + dx(u, 2) + u^2 + dx(u^2)"
    truth = np.array([[decay], [speed], [diffusion], [0], [0]])
    return Case(kind, {"x": x, "t": t}, variables, formula, truth, {}, {"noise": float(noise)})
