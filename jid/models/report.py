"""An estimate as text: what was fitted, what was found, and what to do next."""

from collections.abc import Callable

import numpy as np

from jid.models.equation import with_error
from jid.models.mechanism import Mechanism
from jid.models.summary import Summary
from jid.models.text import listed, wrapped
from jid.solver.certificate import Status

_MOST_RIVALS = 3
# A second solution is said to differ in an unknown if it lies this many standard errors away.
APART = 3.0


def report(model: Mechanism, own: Summary, derive: Callable[[str], tuple[float, float]]) -> str:
    errors = own.errors(np.eye(len(own.point)))
    rows = [("", "estimate", "bound")]
    for name, value, error, bound in zip(own.unknowns, own.point, errors, own.bounds, strict=True):
        rows.append((name, plus_minus(value, error), f"{bound:.2g}".replace("inf", "none")))
    rows += [(text, plus_minus(*derive(text)), "") for text in own.combinations]
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    known = [f"{name} = {value:g}" for name, value in own.known.items()]
    lines = [str(model), *([wrapped(listed(known), "Known:      ")] * bool(known)), ""]
    lines.append(f"{own.status}: rank {own.rank} of {len(own.point)}")
    lines += ["  " + "".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines.append("")
    for name, sensor in own.sensors.items():
        size = f"{sensor.residual:.3g}"
        size = f"{100 * sensor.residual:.3g} % of the value" if sensor.proportional else size
        lines.append(f"The {sensor.samples:,} samples of {name} leave an RMS residual of {size}.")
    if notes := advice(own):
        lines += ["", "What to do next:", *(wrapped(text, "  - ") for text in notes)]
    return "\n".join(lines)


def plus_minus(value: float, error: float) -> str:
    if not np.isfinite(value + error):
        return f"{value:.4g} (undetermined)"
    if not error:
        return f"{value:.4g}"
    digits, size, power = with_error(value, error)
    return f"({digits} ± {size})e{power}" if power else f"{digits} ± {size}"


def advice(own: Summary) -> list[str]:
    names, errors, notes = np.array(own.unknowns), own.errors(np.eye(len(own.point))), [*own.notes]
    explained = np.isinf(errors)
    if explained.any():
        only = f" Of those, they determine {listed(own.combinations)}." * bool(own.combinations)
        notes.append(
            f"These data cannot separate {listed(names[explained].tolist())}.{only} Give "
            f"{len(own.ties)} of them in known, or ask jid.identifiability which sensor would help."
        )
    for place, rival in enumerate(own.rivals):
        explained = explained | (apart := abs(rival - own.point) > APART * errors)
        values = [f"{n} = {v:.4g}" for n, v in zip(names[apart], rival[apart], strict=True)]
        if values and place < _MOST_RIVALS:
            notes.append(
                f"Another solution fits as well, with {listed(values)}. If you know which is "
                "right, rule the other out with limits."
            )
    if own.coarse:
        notes.append(
            "The fit oscillates with few, evenly spaced samples to a cycle, and a faster "
            "oscillation can pass through the same samples. Any bounds assume that the samples "
            "resolve the motion. Give limits that rule out other rates, or sample at uneven times."
        )
    if own.disturbed:
        notes.append(
            "No single run follows the record, so it was fitted in short pieces, as if a "
            "disturbance acted on the equations."
        )
    if own.status == Status.MISFIT:
        notes.append(
            "The residuals are unlike white noise, or louder than was stated, so the equations may "
            "lack something and there are no bounds. The standard errors allow for correlated "
            "noise and a disturbance, but not for a wrong model. Look at jid.plot_fit."
        )
    elif (weak := np.isinf(own.bounds) & ~explained).any():
        notes.append(
            f"The data do not bound {listed(names[weak].tolist())}, and the standard errors may "
            "mislead. Look at the profile, give limits, or measure more."
        )
    if (held := (own.point <= own.low) | (own.point >= own.high)).any():
        notes.append(f"The fit stopped at a limit of {listed(names[held].tolist())}: check it.")
    return notes
