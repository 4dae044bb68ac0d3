"""HDF5 files and xarray's objects, whose attributes say what their numbers mean."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jaxtyping import PyTree

from jid.io.arrays import runs_among
from jid.io.names import RUN
from jid.io.options import ReadOptions
from jid.io.series import Series
from jid.io.table import series_of
from jid.samples.samples import Samples

if TYPE_CHECKING:
    import h5py
    from xarray import DataArray, Dataset

Attributes = Mapping[str, PyTree]
_DEEPEST = 32
# What NetCDF leaves wherever nothing was written.
_FILLS = {
    **{"i2": -32_767, "i4": -2_147_483_647, "i8": 2 - 2**63, "u2": 2**16 - 1, "u4": 2**32 - 1},
    **dict.fromkeys(["f4", "f8"], 1.875 * 2.0**122),
}
_SINCE = re.compile(r"(?i)\s*(days?|hours?|hr|h|minutes?|min|\w*seconds?|sec|[mun]?s) +since")


def hdf5_datasets(
    node: "h5py.HLObject", path: str, seen: set["h5py.HLObject"]
) -> Iterator[tuple[str, "h5py.Dataset"]]:
    """Each by its path. Values that are stored in other files are left out."""
    import h5py

    if path.count("/") > _DEEPEST:
        raise ValueError(f"It has groups within groups over {_DEEPEST} deep.")
    if node in seen and not (isinstance(node, h5py.Dataset) and node.dtype.kind != "O"):
        return
    seen.add(node)
    kind = node.attrs.get("MATLAB_class")
    if isinstance(node, h5py.Group):
        # MATLAB keeps under #refs# whatever its cells and its arrays of structures refer to.
        for name in node:
            if name[0] != "#" and isinstance(node.get(name, getlink=True), h5py.HardLink):
                yield from hdf5_datasets(node[name], f"{path}/{name}", seen)
    elif not isinstance(node, h5py.Dataset) or node.external or node.is_virtual:
        return
    elif h5py.check_ref_dtype(node.dtype) is h5py.Reference:
        parent, _, field = path.rpartition("/")
        for place, member in enumerate(node.file[ref] for ref in np.ravel(node[()]) if ref):
            if kind != b"cell":
                yield from hdf5_datasets(member, f"{parent}/{place}/{field}", seen)
            elif isinstance(member, h5py.Group):
                yield from hdf5_datasets(member, f"{path}/{place}", seen)
    elif kind != b"char" and "MATLAB_empty" not in node.attrs:
        yield path[1:], node


def hdf5_arrays(path: str, dataset: "h5py.Dataset") -> dict[str, np.ndarray]:
    """Its values as they were measured; a table of records gives an array for each field."""
    array, attributes = np.asarray(dataset[()]), dataset.attrs
    if array.dtype.names == ("real", "imag"):
        array = array["real"] + 1j * array["imag"]
    if array.dtype.names:
        return {f"{path}/{field}": array[field] for field in array.dtype.names}
    if (stored := array.dtype).kind in "iuf":
        marks = [np.ravel(attributes.get(name, [])) for name in ("_FillValue", "missing_value")]
        missing = np.isin(array, np.concatenate([*marks, [_FILLS["f8"]]]))
        scale, offset = _packing(attributes)
        array = array if (scale, offset) == (1, 0) else scale * array.astype(float) + offset
        array = _valid(array, missing, attributes, stored, attributes)
    return {path: array.T if "MATLAB_class" in attributes else array}


def runs_of_xarray(source: "Dataset | DataArray", options: ReadOptions) -> list[Series | Samples]:
    whole = source if hasattr(source, "data_vars") else source.to_dataset(name=source.name or "u")
    notes = [each.attrs | each.encoding for each in whole.variables.values()]
    edges = [note.get(key) for note in notes for key in ("bounds", "climatology")]
    edges += [name for name in whole.variables if re.fullmatch(".*_b(ou)?nds", str(name))]
    whole = whole.drop_vars(filter(None, edges), errors="ignore")
    return _runs(whole.assign({name: _decoded(whole[name]) for name in whole.variables}), options)


def _decoded(array: "DataArray") -> tuple[tuple[object, ...], np.ndarray]:
    """What xarray leaves undone of the CF conventions: invalid values, and any calendar."""
    values, encoding = array.to_numpy(), array.encoding
    if values.dtype.kind == "O" and values.size and hasattr(values.flat[0], "calendar"):
        return array.dims, (values - values.min()).astype("timedelta64[us]")
    if values.dtype.kind not in "iuf":
        return array.dims, values
    if unit := _SINCE.match(str(array.attrs.get("units"))):
        length = pd.Timedelta(f"1 {unit[1].lower()}")
        since = (values - np.nanmin(values)).astype(float) * length.total_seconds()
        # Nanoseconds last for only 292 years.
        tick = "ns" if np.nanmax(since) < 1e6 else "us"
        return array.dims, np.round(since * (1e9 if tick == "ns" else 1e6)).astype(f"m8[{tick}]")
    stored, (scale, offset) = np.dtype(encoding.get("dtype", values.dtype)), _packing(encoding)
    marked = encoding.get("_FillValue") is not None and not np.isnan(encoding["_FillValue"])
    fill = _FILLS.get(stored.str[1:], np.nan) if "dtype" in encoding and not marked else np.nan
    missing = np.abs(values - np.float64(scale * fill + offset)) < abs(scale) / 2
    return array.dims, _valid(values, missing, array.attrs, stored, encoding)


def _packing(attributes: Attributes) -> tuple[float, float]:
    scale, offset = attributes.get("scale_factor", 1), attributes.get("add_offset", 0)
    return float(np.ravel(scale)[0]), float(np.ravel(offset)[0])


def _valid(
    values: np.ndarray, missing: np.ndarray, limits: Attributes, stored: np.dtype, how: Attributes
) -> np.ndarray:
    """NaN where `missing` or out of range. Limits that are whole numbers are packed likewise."""
    scale, offset = _packing(how)
    for name, end, side in (("valid_min", 0, -1), ("valid_max", -1, 1)):
        limit = np.ravel(limits.get("valid_range", limits.get(name, "")))[end]
        if limit.dtype.kind in "iu" and stored.kind in "iu":
            missing = missing | (side * ((values - offset) / scale - limit) > 0.5)
        elif limit.dtype.kind in "iuf":
            missing = missing | (side * (values - float(limit)) > 1e-6 * abs(limit))
    return np.where(missing, np.nan, values) if missing.any() else values


def _runs(whole: "Dataset", options: ReadOptions) -> list[Series | Samples]:
    whole = whole.squeeze(drop=True)
    numeric = [array for array in whole.data_vars.values() if array.dtype.kind in "biufc"]
    dims = [str(name) for name in max((array.dims for array in numeric), key=len, default=())]
    whole = whole.drop_dims(set(whole.dims) - set(dims))
    for name in (d for d in dims if d in options.run_columns or RUN.fullmatch(d)):
        parts = (whole.isel({name: k}, drop=True) for k in range(whole.sizes[name]))
        return [run for part in parts for run in _runs(part, dataclasses.replace(options, run=()))]
    for name in (d for d in dims if whole[d].dtype.kind in "OSU" and len(dims) > 1):
        # Text along a dimension names variables.
        spread = {key: array for key, array in whole.items() if name in array.dims}
        apart = {
            f"{key} " * (len(spread) > 1) + str(label): array.isel({name: k}, drop=True)
            for key, array in spread.items()
            for k, label in enumerate(whole[name].to_numpy())
        }
        return _runs(whole.drop_dims(name).assign(apart), options)
    if len(dims) == 1:
        table = whole.to_dataframe().reset_index(drop=dims[0] not in whole)
        return list(series_of(table.rename_axis("Row"), options))
    if bare := [name for name in dims if name not in whole.coords]:
        raise ValueError(f"The dimension {bare[0]!r} has no coordinates.")
    whole = whole.sortby(list(dims))
    fields = {n: a.broadcast_like(whole).transpose(*dims) for n, a in whole.items() if a.ndim}
    stored = {str(n): fields.get(n, whole[n]).to_numpy() for n in (*dims, *whole.data_vars)}
    return runs_among(stored, dataclasses.replace(options, axes=dims))
