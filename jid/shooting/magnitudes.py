"""The likely size of each state and parameter, from the sizes of the data and dimensions alone.

Terms that are added, or equated, have comparable sizes, and the argument of a function such as
`exp` is near one. In logarithms these are linear equations, so the answer follows any change of
units. Random starts come from letting each of them be off by a random factor.

Where the data fix the ratio of some terms of a sum or a choice, nothing can make those comparable.
They then count as one, whose size is their total.
"""

import copy
from collections.abc import Mapping

import numpy as np
from scipy.special import logsumexp

from jid.formula.dynamics import Dynamics
from jid.formula.expression import Call, Derivative, Expression, Name, Number

# The weights of a size that was measured or given, and of the fallback that settles what nothing
# else does. A balance between terms weighs one, as does a start as a hint of its state's size.
_FIRM, _FALLBACK = 10.0, 0.01
_USUAL_EXPONENT, _USUAL_NOISE = 2.0, 0.1
# Terms count as one if their total is this many times their usual size.
_LOPSIDED = 10.0


class Magnitudes:
    """Logarithms of sizes are vectors over the variables, the parameters and a constant.

    Args:
        measured: The size of each input and of `t`.
        sensors: That of each sensor.
        given: That of any parameter or start, by its name.
        rate: How fast the signals change.
        pooled: Whether terms in a fixed ratio may count as one.
    """

    def __init__(
        self,
        field: Dynamics,
        measured: Mapping[str, float],
        sensors: np.ndarray,
        given: Mapping[str, float],
        rate: float,
        pooled: bool = False,
    ) -> None:
        variables = [name for name, _ in field.orders]
        self.names, self.measured, self.rate = [*variables, *field.parameters], measured, rate
        self.basis = np.eye(len(self.names) + 1)
        self.rows: list[np.ndarray] = []
        self.pins: np.ndarray | None = None
        if pooled:
            self.pins, self.rows = self._pins(field, sensors, given), []
        for target, terms in zip(field.targets, field.terms, strict=True):
            self._balanced([target, *terms])
        for (_, expression), size in zip(field.outputs, sensors, strict=True):
            self._require(self._size(expression), size, _FIRM)
        for deviation, size in zip(field.deviations, sensors, strict=False):
            # This sizes the noise's own unknowns, and is too weak to move any others.
            self._weakly([deviation, Number(_USUAL_NOISE * size)], 3 * _FALLBACK)
        for event in (*field.actions, *field.events):
            for entry, value in event.changes:
                self._weakly([field.entries[entry], value], 1.0)
        for event in field.events:
            self._size(event.trigger)
        for _, lag in field.sources:
            if isinstance(lag, str):
                self._require(self._size(Name(lag)), 1 / rate, 1.0)
        usual = np.exp(np.log(sensors[sensors > 0]).mean()) if sensors.any() else 1.0
        for name, unit in zip(self.names, self.basis, strict=False):
            self._require(unit, given.get(name, 0.0), _FIRM)
            self._require(unit, given.get(f"{name}(0)", 0.0), 1.0)
            if name in variables:
                self._require(unit, usual, 10 * _FALLBACK)
            else:
                self._require(unit, 1.0, _FALLBACK)
        rows = np.array(self.rows)
        slots = [*field.entries, *map(Name, field.parameters)]
        of_slots = np.array([self._size(slot) for slot in slots])
        self.response = of_slots[:, :-1] @ np.linalg.pinv(rows[:, :-1])
        self.imbalance = np.linalg.lstsq(rows[:, :-1], rows[:, -1])[1].sum()
        self.typical = np.exp(of_slots[:, -1] - self.response @ rows[:, -1])

    def drawn(self, random: np.random.Generator, spreads: np.ndarray) -> np.ndarray:
        """Sizes of the state and the parameters, for each of the `spreads` of the balances."""
        balances = random.normal(size=(len(spreads), self.response.shape[1])) @ self.response.T
        alone = random.normal(size=balances.shape)
        return self.typical * np.exp(spreads[:, None] * (balances.clip(-4, 4) + alone) / 2)

    def _pins(self, field: Dynamics, sensors: np.ndarray, given: Mapping[str, float]) -> np.ndarray:
        """The matrix that turns all that was measured or given in a size into a constant."""
        pairs = [(part, size) for (_, part), size in zip(field.outputs, sensors, strict=True)]
        pairs += [(Name(name), given.get(name, 0.0)) for name in self.names]
        sizes = [(self._size(part), value) for part, value in pairs if value]
        rows = [size - self._constant(value) for size, value in sizes if size is not None]
        firm = np.reshape(rows, (-1, len(self.basis)))
        return np.asarray(self.basis - self.basis[:, :-1] @ np.linalg.pinv(firm[:, :-1]) @ firm)

    def _pooled(self, sizes: list[np.ndarray], sign: int = 1) -> list[np.ndarray]:
        """Of the terms of one sum. With a negative `sign`, the least prevails."""
        if self.pins is None or len(sizes) < 2:
            return sizes
        pinned, groups = sizes @ self.pins, dict[bytes, list[int]]()
        for place, free in enumerate(np.rint(1e6 * pinned[:, :-1]).astype(int)):
            groups.setdefault(free.tobytes(), []).append(place)
        found = dict(enumerate(sizes))
        for places in groups.values():
            logs = sign * pinned[places, -1]
            if len(places) > 1 and (total := logsumexp(logs)) > logs.mean() + np.log(_LOPSIDED):
                found = {place: size for place, size in found.items() if place not in places}
                largest = places[logs.argmax()]
                found[largest] = sizes[largest] + sign * self.basis[-1] * (total - logs.max())
        return list(found.values())

    def _weakly(self, parts: list[Expression], weight: float) -> None:
        """One balance, in which all the sums inside the parts share as much weight again."""
        before = len(self.rows)
        one, other = map(self._size, parts)
        inner = self.rows[before:]
        self.rows[before:] = [weight * row / np.sqrt(len(inner)) for row in inner]
        if one is not None and other is not None:
            self.rows.append(weight * (one - other))

    def _require(self, size: np.ndarray | None, value: float, weight: float) -> None:
        if size is not None and value:
            self.rows.append(weight * (size - self._constant(value)))

    def _constant(self, value: float) -> np.ndarray:
        return self.basis[-1] * np.log(abs(value))

    def _balanced(self, parts: list[Expression], choice: int = 0) -> np.ndarray | None:
        """A `choice` among the parts goes to the largest if it is 1, or to the least if -1."""
        sums = ([x for x in map(self._size, _summands([part])) if x is not None] for part in parts)
        sizes = [size for terms in sums for size in self._pooled(terms)]
        sizes = self._pooled(sizes, choice) if choice else sizes
        if not sizes:
            return None
        mean = np.mean(sizes, axis=0)
        self.rows += [size - mean for size in sizes]
        return np.asarray(mean)

    def _size(self, expression: Expression) -> np.ndarray | None:
        """None is the size of zero."""
        match expression:
            case Name(name) if name in self.names:
                return np.asarray(self.basis[self.names.index(name)])
            case Name(name):
                return self._size(Number(self.measured[name]))
            case Number(value):
                return self._constant(value) if value and np.isfinite(value) else None
            case Derivative(_, order, operand):
                return self._size(Call("*", (operand, Number(self.rate**order))))
            case Call("+" | "-"):
                return self._balanced([expression])
            case Call("min" | "max" | "abs" as name, arguments):
                return self._balanced(list(arguments), -1 if name == "min" else 1)
            case Call("if", (condition, *branches)):
                self._size(condition)
                return self._balanced(branches, 1)
            case Call("<" | "<=", arguments):
                # A comparison with a number says little, since that may only mark an extreme.
                if not any(isinstance(part, Number) for part in arguments):
                    self._balanced(list(arguments))
            case Call("*" | "/" as symbol, arguments):
                left, right = map(self._size, arguments)
                if left is None or right is None:
                    return None
                return left + right if symbol == "*" else left - right
            case Call("sqrt" | "cbrt" as root, (operand,)):
                return self._size(Call("^", (operand, Number(1 / (2 + (root == "cbrt"))))))
            case Call("^", (base, Number(power))):
                return None if (size := self._size(base)) is None else power * size
            case Call("^", (base, power)):
                self._require(self._size(power), _USUAL_EXPONENT, _FIRM / 3)
                return self._size(Call("^", (base, Number(_USUAL_EXPONENT))))
            case Call("sin" | "cos" | "floor", (operand,)):
                # A wave turns at the signals' own rate, however long the record is.
                waves = copy.copy(self)
                waves.measured = {**self.measured, "t": 1 / self.rate}
                self._require(waves._size(operand), 1.0, 1.0)
            case Call(name, arguments):
                for size in map(self._size, arguments):
                    self._require(size, name != "sign", 1.0)
        return self._constant(1.0)


def _summands(parts: list[Expression]) -> list[Expression]:
    nested = (
        _summands(list(part.arguments))
        if isinstance(part, Call) and part.function in ("+", "-")
        else [part]
        for part in parts
    )
    return [summand for summands in nested for summand in summands]
