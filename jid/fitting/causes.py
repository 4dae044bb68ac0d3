"""The likely cause of a residual: whichever group of further columns explains it best."""

import contextlib
import re
from collections.abc import Iterator, Sequence

import numpy as np

from jid.fitting.assemble import sampled
from jid.fitting.regression import Regression
from jid.formula.expression import Derivative, Name, nodes
from jid.formula.formula import expand
from jid.formula.orders import derivatives_in, highest_orders
from jid.formula.parsing import NAME
from jid.formula.substitution import names_of
from jid.models.equation import Equation
from jid.runtime.arrays import EPS, norm, ratio
from jid.runtime.linalg import least_squares
from jid.samples.samples import Samples
from jid.samples.scales import moving_names
from jid.solver.certificate import Status
from jid.solver.scaling import scale
from jid.solver.system import LinearSystem

# As many as assemble in about a second.
_MOST_CANDIDATES = 120
# A group explains a residual if it leaves half of what chance would. So does a rival that leaves
# less than twice what the best does, and a further column must earn as much.
_CONVINCING = 2.0
# How many columns a group may spend. One bad sample lies under several test functions.
_MOST_ADDED = {"terms": 3, "trends": 4, "lags": 2, "orders": 2, "rows": 8}
_HIGHEST_ADDED = 3
# So many delays of an input are tried at once, up to this share of the shortest run.
_DELAYS, _LONGEST_DELAY = 24, 0.125
# A group that does this much better than chance is a lead, though no explanation.
_LEAD = 1.15
# A residual is local if half of its power lies in this share of the record.
_LOCAL = 0.125
_CAUSES = {
    "terms": "Add {found} to the terms of {target}",
    "trends": "Check the sensors of {target} for drift, or let its coefficients vary in time",
    "lags": "Check the timing of {found} in {target}: a held input, a delay or a sensor's lag "
    "would act like its derivative",
    "delays": "Check the timing of the inputs of {target}, and try the delay {found}",
    "orders": "Raise the order of {target} by adding {found}, since a state seems to be missing",
    "rows": "Look for a jump, an outlier or a filter's transient in {target}{found}, and cut the "
    "record there or set those samples to NaN",
}
# The few columns that explain most, the residual's fall, and that over its fall by chance.
_Additions = tuple[list[int], float, float]


def causes(regression: Regression, equations: Sequence[Equation]) -> Iterator[str]:
    system, groups = regression.system, _candidates(regression)
    names = [name for group in groups.values() for name in group]
    G, further, b = _extended(regression, names)
    columns = np.split(further, np.cumsum(list(map(len, groups.values())))[:-1], axis=1)
    offered = dict(zip(groups, columns, strict=True))
    moments = offered["rows"]
    times = ratio(moments[:, 1], moments[:, 0]) if moments.size else np.zeros(0)
    for equation in equations:
        misfit, loudness = equation.status == Status.MISFIT, _loudness(system, equation)
        if not misfit and loudness < 1 / _CONVINCING:
            # What is left is rounding.
            continue
        target = b[:, system.targets.index(equation.target)]
        residual = np.asarray(target - G @ least_squares(G, target))
        # A bad sample spoils a few rows, and a jump also shifts all that follow.
        rows = np.argsort(-abs(residual))[: _MOST_CANDIDATES // 2]
        after = np.arange(len(G))[:, None] - rows
        offered["rows"] = np.column_stack(
            [after == 0, (after >= 0) * moments[:, :1].sum(1)[:, None]]
        )
        found = {g: _additions(G, extra, target, _MOST_ADDED[g]) for g, extra in offered.items()}
        groups["delays"], found["delays"] = _delays(regression, equation.target)
        best = max(score for _, _, score in found.values())
        # Even the true cause leaves the noise, so one that is little louder can gain little.
        enough = min(loudness ** (1 / 3), _CONVINCING) if loudness > _CONVINCING else _CONVINCING
        least = max(best / _CONVINCING, enough)
        if best < enough and (misfit or loudness > _CONVINCING):
            yield _described(equation.target, residual, times, loudness)
            least = max(best, _LEAD)
        # Of rival causes, a term is the easiest to try. A higher order can mimic most others.
        for group in sorted(found, key=lambda g: (g != "terms", g == "orders", -found[g][2])):
            added, fall, score = found[group]
            if score < least:
                continue
            if group == "rows":
                text = f" near t = {times[rows[added[0] % len(rows)]]:.4g}" if times.size else ""
            elif group == "lags":
                text = ", ".join(groups[group][place][3:-1] for place in added)
            else:
                text = " + ".join(groups[group][place] for place in added)
            cause = _CAUSES[group].format(found=text, target=equation.target)
            yield f"{cause}: the residual shrinks to {1 / fall:.2g} of its size."


def _described(target: str, residual: np.ndarray, times: np.ndarray, loudness: float) -> str:
    """What a residual that nothing explains is like. Its rows lie at these `times`, if any."""
    size = f"{loudness:,.0f} times" if loudness > _CONVINCING else "more than"
    text = f"The residual of {target} is {size} what white noise leaves"
    if not times.size:
        return f"{text}. A term or a variable may be missing, or a solver coarse (tolerance=)."
    width = max(int(_LOCAL * len(residual)), 1)
    shares = np.convolve(residual**2, np.ones(width), "valid") / (residual @ residual)
    if shares.max() > 1 / 2:
        span = times[shares.argmax() :][:width]
        return (
            f"{text}, and {100 * shares.max():.0f} % of it lies between t = {span.min():.4g} and "
            f"{span.max():.4g}. Look there for a disturbance, or for a limit that the system meets."
        )
    changes = np.count_nonzero(np.diff(np.sign(residual)))
    if changes < len(residual) / 4:
        return (
            f"{text}, and slow: it keeps its sign for about {np.ptp(times) / (changes + 1):.2g} in "
            "t. That points to an unmeasured input or state, or to noise that was filtered."
        )
    return (
        f"{text}, and changes quickly all along the record. That points to a fast disturbance, to "
        "noise that was filtered or correlated (use the raw samples, or state noise=), or to a "
        "coarse solver (tolerance=)."
    )


def _candidates(regression: Regression) -> dict[str, list[str]]:
    """Further terms by group. Those of `rows` only tell the time of each row."""
    system, parsed, runs = regression.system, regression.parsed, regression.runs
    present = {name.replace(" ", "") for name in (*system.terms, *system.targets)}
    # In `gain*voltage ~ …`, the voltage explains all and nothing.
    targets = parsed.columns[len(system.terms) :]
    plain = set(names_of(side for side in targets if not derivatives_in([side])))
    shared = set.intersection(*(set(run.candidates()) for run in runs))
    terms = [t for t in runs[0].candidates() if t in shared and t.replace(" ", "") not in present]
    terms = [term for term in terms if plain.isdisjoint(re.findall(NAME, term))]
    groups = {"terms": terms[: max(_MOST_CANDIDATES - len(system.terms), 0)], "rows": []}
    if not isinstance(runs[0], Samples) or runs[0].axis_names != ("t",):
        return groups
    times = np.asarray(runs[0].axes["t"], float)
    clock = f"((t - {times[0]:.17g})/{np.ptp(times):.17g})"
    variables = [name for name in runs[0].variables if name in parsed.names and name in shared]
    inside = (node for side in parsed.columns for node in nodes(side))
    moving = {node.operand for node in inside if isinstance(node, Derivative)}
    # A drift adds its slope, and itself times the equation's slope in each variable.
    trends = [f"{clock}^{power}" for power in (0, 2, 3)]
    products = expand(f"poly({', '.join(variables)}, degree=2)") if variables else ["1"]
    trends += [f"{clock}*{term}" for term in [*products][: _MOST_CANDIDATES // 4]]
    used = {
        n.name
        for side in parsed.columns[: len(system.terms)]
        for n in nodes(side)
        if isinstance(n, Name)
    }
    lags = [f"dt({name})" for name in variables if name in used - moving_names(parsed)]
    highest = highest_orders(parsed.columns)
    governed = {name: highest[name] for name in variables if Name(name) in moving}
    orders = [f"dt({name}, {k + 1})" for name, k in governed.items() if k < _HIGHEST_ADDED]
    friction = [f"sign(dt({name}))" for name, order in governed.items() if order == 2]
    groups["terms"] += [term for term in friction if term not in present]
    return groups | {"trends": trends, "lags": lags, "orders": orders, "rows": ["t^0", "t^1"]}


def _delays(regression: Regression, target: str) -> tuple[list[str], _Additions]:
    """Late inputs, and the best of them. They cost rows, so they get a system of their own."""
    runs, parsed = sampled(regression.runs), regression.parsed
    names, found = list[str](), (list[int](), 1.0, 1.0)
    if not runs or runs[0].axis_names != ("t",):
        return names, found
    moving = moving_names(parsed)
    unexplained = (
        parsed.names - moving if moving else parsed.names & {*regression.options["inputs"]}
    )
    inputs = [name for name, x in runs[0].variables.items() if name in unexplained and np.ndim(x)]
    step = float(np.median(np.diff(runs[0].axes["t"])))
    low, high = 2.0, _LONGEST_DELAY * min(run.shape[0] for run in runs)
    # A wide grid, and then a fine one around the best. Gaps may leave too few samples for either.
    with contextlib.suppress(ValueError):
        for _ in range(2 if inputs and high > low else 0):
            counts = np.unique(np.geomspace(low, high, _DELAYS).round())
            late = [f"{name}(t - {count * step:.4g})" for name in inputs for count in counts]
            G, further, b = _extended(regression, late)
            names, found = late, _additions(G, further, b[:, parsed.targets.index(target)], 1)
            place = sum(found[0]) % len(counts)
            low, high = counts[max(place - 1, 0)], counts[min(place + 1, len(counts) - 1)]
    return names, found


def _extended(regression: Regression, names: Sequence[str]) -> list[np.ndarray]:
    """G, the further columns, and b."""
    G, b = (np.nan_to_num(side, posinf=0, neginf=0) for side in regression.extended(names))
    return [*np.split(G, [len(regression.system.terms)], axis=1), b]


def _additions(G: np.ndarray, offered: np.ndarray, b: np.ndarray, most: int) -> _Additions:
    most = min(most, offered.shape[1], (len(G) - G.shape[1]) // 2)
    if most < 1 or not b.any():
        return [], 1.0, 1.0
    G, offered = (ratio(matrix, norm(matrix)) for matrix in (G, offered))

    def residual(added: list[int], target: np.ndarray) -> float:
        columns = np.column_stack([G, offered[:, added]])
        return float(norm(target - columns @ np.linalg.lstsq(columns, target)[0]))

    def forward(target: np.ndarray) -> tuple[list[int], np.ndarray]:
        chosen: list[int] = []
        history, floor = [residual([], target)], 1e3 * EPS * norm(target)
        for _ in range(most):
            used = np.column_stack([G, offered[:, chosen]])
            both = np.column_stack([offered, target])
            both = both - used @ np.linalg.lstsq(used, both)[0]
            unit = ratio(both[:, :-1], norm(both[:, :-1]) * (norm(both[:, :-1]) > 1e3 * EPS))
            sizes = norm(both[:, -1:] - unit * (both[:, -1] @ unit))
            # Of candidates that do about equally well, the simplest comes first.
            chosen.append(int(np.argmax(sizes <= 1.05 * sizes.min() + floor)))
            history.append(sizes[chosen[-1]])
        return chosen, np.array(history) + floor

    chosen, history = forward(b)
    luck = forward(np.random.default_rng(0).normal(size=len(b)))[1]
    enough = min(_CONVINCING, (history[0] / history[-1]) ** 0.25) * history[-1]
    chosen = chosen[: max(int(np.argmax(history <= enough)), 1)]
    for place in list(chosen):
        if residual([other for other in chosen if other != place], b) <= enough:
            chosen.remove(place)
    fall = ratio(history[0], max(residual(chosen, b), history[-1]))
    return chosen, float(fall), float(fall * luck[len(chosen)] / luck[0])


def _loudness(system: LinearSystem, equation: Equation) -> float:
    """The residual, over that which the draws of the noise and the known errors leave."""
    scaled = scale(system)
    vector = scaled.vector(equation.coefficients, system.targets.index(equation.target))
    return float(ratio(norm(scaled.columns @ vector), scaled.expected(vector[:, None])[0]))
