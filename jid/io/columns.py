"""A table's columns under short names, as floats, timestamps or text."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from jid.io.cells import EXACT, or_text
from jid.io.names import MONTH_NUMBERS, PARTS, matching, short_names
from jid.runtime.messages import few

_TEXT = "string", "mixed", "mixed-integer"
_NUMBERS = "boolean", "integer", "decimal", "floating", "mixed-integer-float"
_ZONE = re.compile(r"(?i)tz|(time_?)?zone|(utc|gmt|tz)_?offset")
_BARE_CLOCK = r"\d:\d\d(?:[.,]\d+)?(?: ?[AP]M)?$"
# Spectral solvers leave an imaginary part below this share of the real one.
_NEGLIGIBLE = 1e-4


class Columns:
    """Numbers are NumPy's arrays, since each call to pandas costs as much as a step of a small fit.

    Attributes:
        headers: Of all columns, in their order. They may be empty.
        others: The columns of timestamps and of text.
        counts: Whole numbers that floats round, such as nanoseconds since 1970, less their least.
    """

    def __init__(self, table: pd.DataFrame) -> None:
        self.rows, self.labelled = table.index, any(isinstance(n, str) and n for n in table.columns)
        self.headers, self.others = dict[str, str](), dict[str, pd.Series]()
        self.numbers, self.counts = dict[str, np.ndarray](), dict[str, np.ndarray]()
        given = [str(header) if self.labelled else "" for header in table.columns]
        for name, header, (_, cells) in zip(short_names(given), given, table.items(), strict=True):
            if isinstance(cells.dtype, pd.ArrowDtype):
                plain = cells.array.__arrow_array__().to_pandas(integer_object_nulls=True)
                cells = plain.set_axis(table.index).rename(header)
            elif isinstance(cells.dtype, pd.PeriodDtype):
                cells = cells.dt.to_timestamp()
            elif isinstance(cells.dtype, pd.CategoricalDtype):
                cells = cells.astype(object).infer_objects()
            if not self._joins_zones(name, cells):
                self.headers |= dict.fromkeys(self._add(name, cells), header)
        if not self.headers or table.empty:
            raise ValueError("The table is empty.")

    def _joins_zones(self, name: str, cells: pd.Series) -> bool:
        """Whether the cells are the changing zones of an earlier clock, which then takes them."""
        if not _ZONE.fullmatch(name):
            return False
        texts = {other: column.astype(str) for other, column in self.others.items()}
        clocks = [other for other, text in texts.items() if text.str.contains(_BARE_CLOCK).any()]
        zones = cells.reset_index(drop=True)
        if not clocks or not (zones.nunique() > 1 or zones.astype(str).str.contains("/").any()):
            return False
        if zones.dtype.kind in "if":
            # Summer time is an hour ahead, whether that is written as 1, 60, 100 or 3600.
            if zones.nunique() > 2 or zones.max() - zones.min() not in (1, 60, 100, 3_600):
                raise ValueError(f"The offsets in {name!r} are unclear: save the times in UTC.")
            zones = zones.map({zones.min(): "+00:00", zones.max(): "+01:00"})
        clock = self.others[clocks[-1]]
        self.others[clocks[-1]] = (texts[clocks[-1]] + " " + zones.fillna("")).where(clock.notna())
        return True

    def _add(self, name: str, cells: pd.Series) -> list[str]:
        """Returns the names of the columns that the cells make."""
        kind = pd.api.types.infer_dtype(cells)
        if kind == "mixed" and not cells.map(pd.api.types.is_scalar).all():
            return []
        # A mark such as "." for a missing value may have left a DataFrame's numbers as text.
        if kind in _TEXT and (numbers := pd.to_numeric(cells.astype(object), "coerce")).count():
            kind = pd.api.types.infer_dtype(cells := or_text(numbers, cells, cells.name))
        if kind == "integer" and cells.count() and abs(cells.dropna().iloc[-1]) > EXACT:
            whole = cells.astype("Int64")
            self.counts[name] = (whole - whole.min()).to_numpy(float, na_value=np.nan)
        if kind in _NUMBERS or kind == "complex":
            given = getattr(cells.dtype, "numpy_dtype", cells.dtype)
            array = cells.to_numpy(given if given.kind in "fc" else float, na_value=np.nan)
            self.numbers |= (parts := real_parts(name, array))
            return list(parts)
        cells, before = cells.reset_index(drop=True), next(reversed(self.headers), "")
        if cells.dtype.kind == "O" and 0 < cells.nunique() <= len(MONTH_NUMBERS):
            words = cells.dropna().astype(str).str.lower()
            months = words[words.str.isalpha()].str[:3].map(MONTH_NUMBERS)
            if re.fullmatch(PARTS["month"], name, re.I) and months.count() == len(words):
                self.numbers[name] = months.reindex(cells.index).to_numpy(float)
                return [name]
            if re.fullmatch(PARTS["quarter"], name, re.I) and words.str.fullmatch("q[1-4]").all():
                self.numbers[name] = words.str[1].astype(float).reindex(cells.index).to_numpy()
                return [name]
            if before in self.others and {*words} <= {"am", "pm"}:
                clocks = self.others[before].astype(str)
                if clocks.str.contains(r"\d:\d\d$").any():
                    self.others[before] = clocks + " " + words.str.upper()
                    return []
        self.others[name] = cells
        return [name]

    def __getitem__(self, name: str) -> pd.Series:
        return self.others[name] if name in self.others else pd.Series(self.numbers[name])

    def named(self, wanted: str) -> str:
        """The column that a user means by its name or its header."""
        for spellings in (list(self.headers), list(self.headers.values())):
            if found := matching(wanted, spellings):
                return list(self.headers)[spellings.index(found)]
        raise ValueError(f"There is no column {wanted!r}; there are {few(self.headers)}.")

    def drop(self, names: Iterable[str]) -> None:
        for name in names:
            for columns in (self.headers, self.numbers, self.others):
                columns.pop(name, None)

    def place(self, row: int | np.integer) -> str:
        """As a message calls it."""
        return f"{self.rows.name} {self.rows[row]}"


def real_parts(name: str, array: np.ndarray) -> dict[str, np.ndarray]:
    """A complex array is two variables, unless its imaginary part is only a solver's error."""
    if array.dtype.kind != "c":
        return {name: array}
    real, imaginary = (np.fmax.reduce(np.abs(p), None, initial=0) for p in (array.real, array.imag))
    if imaginary <= _NEGLIGIBLE * real:
        return {name: array.real}
    return {f"{name}_re": array.real, f"{name}_im": array.imag}


def known(values: np.ndarray) -> np.ndarray:
    return values[~np.isnan(values)]


def median(values: np.ndarray) -> float:
    """Of those that are known, or NaN if none is."""
    return float(np.median(given)) if len(given := known(values)) else np.nan


def splits(values: np.ndarray, unit: float = 1) -> bool:
    """Whether some value lies between two whole units."""
    return bool((np.floor(values / unit) * unit != values)[~np.isnan(values)].any())
