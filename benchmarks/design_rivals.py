"""What `design_run` is measured against. Nothing here uses jid but to read a rig's numbers.

A plan is an input as a function of time, and the times at which the sensors are read.
"""

import itertools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax

DRAWS, SEARCH_STARTS, SEARCH_STEPS, HAND_STEPS, RATE, PENALTY = 16, 11, 400, 200, 0.2, 30.0


class Bench:
    """A case's runs and their Cramér–Rao errors, by Runge–Kutta steps from sample to sample."""

    def __init__(self, case):
        self.case, self.rig, self.truth = case, case.rig, np.array([*case.values.values()])
        self.start = np.array([case.rig.start[name][0] for name in case.model.states])
        self.low, self.high = case.rig.limits.get("u", (0.0, 0.0))
        self.slew, self.end = case.rig.slew.get("u", np.inf), case.rig.duration
        endless = (-np.inf, np.inf)
        self.box = np.array([case.rig.limits.get(name, endless) for name in case.model.states]).T
        self.even = np.linspace(0, self.end, case.rig.samples)
        # Early readings need short steps.
        self.nodes = self.even**2 / self.end if self.rig.sample_times else self.even
        shares = np.array([1e-6, 0.5, 1 - 1e-6])
        self.stages = self.nodes[:-1, None] + np.diff(self.nodes)[:, None] * shares
        self.judge = jax.jit(jax.vmap(self._judge))

    def rates(self, state, u, values):
        return jnp.array(self.case.field(state, u, *values))

    def states(self, inputs, values):
        def step(y, row):
            h, (first, middle, last) = row
            a = self.rates(y, first, values)
            b = self.rates(y + h / 2 * a, middle, values)
            c = self.rates(y + h / 2 * b, middle, values)
            new = y + h / 6 * (a + 2 * b + 2 * c + self.rates(y + h * c, last, values))
            return new, new

        later = jax.lax.scan(step, self.start, (np.diff(self.nodes), inputs))[1]
        return jnp.vstack([self.start, later])

    def scored(self, states, slopes, times):
        """The RMS relative error, and how far the states pass their limits."""
        rows = slopes[:, np.array(self.case.read)].reshape(len(self.nodes), -1)
        if self.rig.sample_times:
            rows = jax.vmap(lambda column: jnp.interp(times, self.nodes, column), 1, 1)(rows)
        G = rows.reshape(-1, len(self.truth)) * self.truth / self.rig.noise.size
        variance = jnp.trace(jnp.linalg.inv(G.T @ G + 1e-9 * jnp.eye(G.shape[1]))) / G.shape[1]
        excess = jnp.maximum(states - self.box[1], self.box[0] - states).max()
        return jnp.sqrt(variance), excess

    def _judge(self, inputs, times):
        slopes, states = jax.jacfwd(lambda v: (self.states(inputs, v),) * 2, has_aux=True)(
            self.truth
        )
        return self.scored(states, slopes, times)

    def errors(self, plans):
        """Each plan's error and excess, in batches of one size."""
        inputs = np.array([u(self.stages) for u, _ in plans])
        times = np.array([at for _, at in plans])
        batches = np.resize(np.arange(len(plans)), (-(-len(plans) // DRAWS), DRAWS))
        found = np.hstack([self.judge(inputs[rows], times[rows]) for rows in batches])
        return np.nan_to_num(found[:, : len(plans)], nan=np.inf)

    def within_limits(self, plans, centre):
        """Each input is scaled about the `centre`, by bisection, until its run keeps the limits."""

        def scaled(shares):
            pairs = zip(plans, shares, strict=True)
            return [(lambda t, u=u, s=s: centre + s * (u(t) - centre), at) for (u, at), s in pairs]

        shares = np.ones(len(plans))
        if np.isfinite(self.box).any():
            shares *= 0
            for step in 0.5 ** np.arange(10):
                tried = np.minimum(shares + step, 1)
                shares = np.where(self.errors(scaled(tried))[1] <= 0, tried, shares)
        return scaled(shares)

    def plan(self, point):
        """From numbers within ±1: sample times, held levels, or knots joined by lines."""
        if self.rig.sample_times:
            return jnp.zeros_like, self.end * ((point + 1) / 2) ** 2
        levels = (self.low + self.high) / 2 + (self.high - self.low) / 2 * point
        if self.rig.hold:
            last = len(levels) - 1
            return lambda t: levels[
                jnp.minimum((t / self.rig.hold + 1e-9).astype(int), last)
            ], self.even
        knots = np.linspace(0, self.end, len(point))
        if self.slew < np.inf:
            most = self.slew * knots[1]

            def move(level, share):
                return (jnp.clip(level + most * share, self.low, self.high),) * 2

            levels = jnp.r_[levels[0], jax.lax.scan(move, levels[0], point[1:])[1]]
        return lambda t: jnp.interp(t, knots, levels), self.even

    def point(self, plan):
        """The numbers whose `plan` is nearest."""
        if self.rig.sample_times:
            return 2 * np.sqrt(plan[1] / self.end) - 1
        knots = np.linspace(0, self.end, self.case.knots, endpoint=not self.rig.hold)
        levels = np.asarray(plan[0](knots))
        point = (2 * levels - self.low - self.high) / (self.high - self.low)
        if self.slew < np.inf:
            point[1:] = np.diff(levels) / (self.slew * knots[1])
        return point


def conventional(bench, random):
    """The median plan of each family of inputs, each as strong as the limits allow."""
    rig, end, t = bench.rig, bench.end, bench.even
    if count := rig.sample_times:
        ladders = {
            f"times in ratio from {first}": np.geomspace(first, end, count)
            for first in (0.1, 0.25, 0.5, 1)
        }
        even = {"even times": np.linspace(0, end, count + 1)[1:]}
        return {name: (np.zeros_like, times) for name, times in (even | ladders).items()}
    centre, half = (bench.low + bench.high) / 2, (bench.high - bench.low) / 2
    # Scaled inputs shrink towards the level that keeps the states furthest from their limits.
    levels = np.linspace(bench.low, bench.high, DRAWS)
    steady = levels[
        bench.errors([(lambda s, u=level: u + 0 * s, t) for level in levels])[1].argmin()
    ]

    def played(values, held=False):
        values = values / np.abs(values).max()
        if rig.hold:
            values = values[
                np.searchsorted(t, (np.floor(t / rig.hold + 1e-9) + 0.5) * rig.hold).clip(
                    max=len(t) - 1
                )
            ]
        if held and bench.slew < np.inf:
            most = bench.slew * t[1] / half
            values = np.array(
                [*itertools.accumulate(values, lambda a, b: a + np.clip(b - a, -most, most))]
            )
        elif held or rig.hold:
            return lambda s: centre + half * values[(s / t[1] + 1e-9).astype(int)], t
        size = min(half, bench.slew * t[1] / max(np.abs(np.diff(values)).max(), 1e-300))
        return lambda s: centre + size * np.interp(s, t, values), t

    families = {
        f"step at {share:.0%}": [played(np.where(t < share * end, -1.0, 1.0), True)]
        for share in (0, 0.25, 0.5)
    }
    families["step down at 50%"] = [played(np.where(t < end / 2, 1.0, -1.0), True)]
    for cycles in (n for n in (3, 5, 10, 20, 40, 80) if 20 * n < len(t)):
        angles = 2 * np.pi * np.outer(t / end, np.arange(1, cycles + 1))
        phases = random.uniform(0, 2 * np.pi, (DRAWS, cycles))
        signs = random.choice([-1.0, 1.0], (DRAWS, 2 * cycles + 1))
        families |= {
            f"chirp to {cycles} cycles": [played(np.sin(np.pi * cycles * (t / end) ** 2))],
            f"multisine to {cycles} cycles": [
                played(np.cos(angles + draw).sum(axis=1)) for draw in phases
            ],
            f"{2 * cycles} random binary levels": [
                played(draw[(2 * cycles * t / end).astype(int)], True) for draw in signs
            ],
        }
    medians = {}
    for name, plans in families.items():
        plans = bench.within_limits(plans, steady if np.isfinite(bench.box).any() else centre)
        medians[name] = plans[np.argsort(bench.errors(plans)[0])[len(plans) // 2]]
    return medians


def _descent(loss, steps):
    """Compiles Adam within ±1, which returns the best point that it saw and its loss."""
    adam = optax.adam(optax.cosine_decay_schedule(1.0, steps, 0.005))

    def step(carry, rate):
        point, state = carry
        (_, merit), gradient = jax.value_and_grad(loss, has_aux=True)(point)
        change, state = adam.update(jnp.nan_to_num(gradient), state)
        return (jnp.clip(point + rate * change, -1, 1), state), (
            point,
            jnp.nan_to_num(merit, nan=np.inf),
        )

    def run(point, rate=RATE):
        points, merits = jax.lax.scan(step, (point, adam.init(point)), jnp.full(steps, rate))[1]
        return points[merits.argmin()], merits.min()

    return run


def _penalised(error, excess, bench):
    size = np.ptp(bench.box, axis=0).min()
    passed = jnp.maximum(excess, 0) / size if size < np.inf else 0.0
    return jnp.log(error) + PENALTY * passed, jnp.log(error) + 1e3 * passed


def direct_search(bench, random, designs):
    """Inputs of any shape: from the best of many random ones or corners, and from `designs`."""
    knots = bench.case.knots

    def loss(point):
        u, times = bench.plan(point)
        return _penalised(*bench._judge(u(bench.stages), times), bench)

    points = np.array([*itertools.product([-1.0, 1.0], repeat=knots)]) if bench.rig.hold else None
    if points is None:
        blocks = (random.uniform(-1, 1, random.integers(3, max(knots // 4, 9))) for _ in range(512))
        points = np.array(
            [np.interp(np.linspace(0, len(row) - 1, knots), range(len(row)), row) for row in blocks]
        )
    screened = jax.jit(
        lambda points: jax.lax.map(lambda point: loss(point)[1], points, batch_size=DRAWS)
    )(points)
    starts = points[np.argsort(screened)[:SEARCH_STARTS]]
    rates = np.r_[np.full(len(starts), RATE), np.full(len(designs), RATE / 4)]
    starts = np.vstack([starts, *map(bench.point, designs)])
    points, merits = jax.jit(jax.vmap(_descent(loss, SEARCH_STEPS)))(starts, rates)
    return bench.plan(points[np.argmin(merits)])


def hand_written(bench):
    """A compiled Fisher design from one start, as one would write it with diffrax and optax."""
    count, stops = len(bench.start), bench.nodes
    # The longest steps that follow the model and land on the input's switches.
    stride = 4 if len(stops) > 300 and not bench.rig.sample_times else 2
    steps = diffrax.StepTo(stops[::stride])

    def loss(point):
        u, times = bench.plan(point)

        def field(t, both, _):
            state, slopes = both
            by_state, by_values = jax.jacfwd(bench.rates, (0, 2))(state, u(t), bench.truth)
            return bench.rates(state, u(t), bench.truth), by_state @ slopes + by_values

        first = jnp.array(bench.start), jnp.zeros((count, len(bench.truth)))
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            diffrax.Tsit5(),
            0.0,
            stops[-1],
            None,
            first,
            saveat=diffrax.SaveAt(ts=stops),
            stepsize_controller=steps,
            max_steps=len(stops) // stride + 1,
            adjoint=diffrax.RecursiveCheckpointAdjoint(len(stops) // stride + 1),
            throw=False,
        )
        return _penalised(*bench.scored(*solution.ys, times), bench)

    return jax.jit(_descent(loss, HAND_STEPS))
