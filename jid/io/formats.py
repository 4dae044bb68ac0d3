"""From a path, a DataFrame or an xarray object to runs, by the kind of file."""

import bz2
import gzip
import importlib
import lzma
import zipfile
from collections.abc import Callable, Iterator, Sequence
from io import BufferedIOBase
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import scipy.io

from jid.io import tabular
from jid.io.arrays import samples_in
from jid.io.grouping import RUN
from jid.io.table import Roles, samples_of
from jid.samples.samples import Samples

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

MAX_BYTES = 2_000_000_000
_OPENERS: dict[str, Callable[..., BufferedIOBase]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def from_file(
    path: Path, roles: Roles, decimal: str | None, sheet: str | None, axes: Sequence[str] | None
) -> list[Samples]:
    if not path.is_file():
        raise FileNotFoundError(f"{path}: there is no such file.")
    load = _LOADERS.get(path.suffix.lower(), _text)
    try:
        content = _loaded(path, load)
        if isinstance(content, bytes):
            return samples_of(tabular.text_table(content, decimal), roles)
        if isinstance(content, dict) and load in (tabular.xlsx_sheets, tabular.xls_sheets):
            return samples_of(tabular.sheet_table(content, sheet, decimal), roles)
        if isinstance(content, dict):
            return samples_in(content, roles, axes)
        return from_object(content, roles)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


def from_object(source: "pd.DataFrame | Dataset | DataArray", roles: Roles) -> list[Samples]:
    """A DataFrame's index counts as a column if it has a name or holds times."""
    if not isinstance(source, pd.DataFrame):
        return _from_xarray(source, roles)
    if any(source.index.names) or source.index.dtype.kind in "fmM":
        names = [name or "time" for name in source.index.names]
        source = source.reset_index(names=names, allow_duplicates=True)
    source = source.reset_index(drop=True).infer_objects().rename_axis("Row")
    return samples_of(source, roles)


def _from_xarray(source: "Dataset | DataArray", roles: Roles) -> list[Samples]:
    whole = source if hasattr(source, "data_vars") else source.to_dataset(name=source.name or "u")
    whole = whole.squeeze(drop=True)
    longest = max((array.dims for array in whole.data_vars.values()), key=len, default=())
    dims = [str(name) for name in longest]
    whole = whole.drop_dims(set(whole.dims) - set(dims))
    for name in (d for d in dims if d in roles.run or RUN.fullmatch(d)):
        parts = (whole.isel({name: k}, drop=True) for k in range(whole.sizes[name]))
        return [run for part in parts for run in _from_xarray(part, roles._replace(run=()))]
    for name in (d for d in dims if whole[d].dtype.kind in "OSU" and len(dims) > 1):
        # Text along a dimension names variables.
        spread = [key for key, array in whole.items() if name in array.dims]
        apart = {
            (f"{key} {label}" if len(spread) > 1 else str(label)): whole[key].isel(
                {name: k}, drop=True
            )
            for key in spread
            for k, label in enumerate(whole[name].to_numpy())
        }
        return _from_xarray(whole.drop_dims(name).assign(apart), roles)
    if len(dims) == 1:
        return from_object(whole.to_dataframe().reset_index(drop=dims[0] not in whole), roles)
    if bare := [name for name in dims if name not in whole.coords]:
        raise ValueError(f"The dimension {bare[0]!r} has no coordinates.")
    whole = whole.sortby(list(dims))
    fields = {
        n: v.broadcast_like(whole).transpose(*dims) if v.ndim else v for n, v in whole.items()
    }
    arrays = {name: whole[name] for name in dims} | fields
    return samples_in({str(name): array.to_numpy() for name, array in arrays.items()}, roles, dims)


def _loaded(path: Path, load: Callable[[Path], object]) -> object:
    try:
        _require_size(path.stat().st_size)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                _require_size(sum(member.file_size for member in archive.infolist()))
        return load(path)
    # Each library has errors of its own for a damaged file.
    except Exception as error:
        raise ValueError(f"This {path.suffix} file cannot be read. {error}") from None


def _require_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"It holds over {MAX_BYTES:,} bytes, which is the limit.")


def _extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ValueError(f"It needs {module}: pip install 'jid[{extra}]'.") from None


def _text(path: Path) -> bytes:
    opener = _OPENERS.get(path.suffix.lower(), open)
    if path.suffix.lower() == ".zip":
        archive = zipfile.ZipFile(path)
        members = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
        if len(members) != 1:
            raise ValueError("An archive must hold one file: unpack it, and give the files.")
        with archive:
            return archive.read(members[0])
    with opener(path, "rb") as file:
        content = file.read(MAX_BYTES + 1)
    _require_size(len(content))
    return content


def _npz(path: Path) -> dict[str, object]:
    with np.load(path, allow_pickle=False) as arrays:
        return dict(arrays)


def _npy(path: Path) -> pd.DataFrame:
    array = np.load(path, allow_pickle=False)
    if array.ndim > 2 or (array.ndim == 2 and min(array.shape) > 64):
        raise ValueError("A field needs its axes: save them with it, in a .npz file.")
    return pd.DataFrame(array.T if len(array) < array.shape[-1] else array)


def _mat(path: Path) -> dict[str, object]:
    if scipy.io.matlab.matfile_version(path)[0] == 2:
        return _hdf5(path)
    return dict(_flattened("", scipy.io.loadmat(path, simplify_cells=True)))


def _flattened(path: str, value: object) -> Iterator[tuple[str, object]]:
    """The arrays in structures, and in arrays of them, by their paths."""
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(f"{path}/{key}", member)
    else:
        yield path[1:], value


def _hdf5(path: Path) -> dict[str, object]:
    h5py, names = _extra("h5py", "hdf5"), list[str]()
    with h5py.File(path) as file:
        file.visit(names.append)
        # MATLAB keeps its cells under #refs#. Values that are stored in other files are not read.
        found = {n: file[n] for n in names if isinstance(file[n], h5py.Dataset) and n[0] != "#"}
        found = {n: data for n, data in found.items() if not (data.external or data.is_virtual)}
        _require_size(sum(data.nbytes for data in found.values()))
        arrays: dict[str, object] = {}
        for name, data in found.items():
            array, kind = np.asarray(data[()]), data.attrs.get("MATLAB_class")
            if array.dtype.names == ("real", "imag"):
                array = array["real"] + 1j * array["imag"]
            if kind != b"char" and "MATLAB_empty" not in data.attrs:
                parts = {f"{name}/{part}": array[part] for part in array.dtype.names or ()}
                arrays |= parts or {name: array.T if kind else array}
        return arrays


def _netcdf(path: Path) -> "Dataset":
    with _extra("xarray", "netcdf").open_dataset(path) as dataset:
        _require_size(dataset.nbytes)
        return dataset.load()


def _parquet(path: Path) -> pd.DataFrame:
    with _extra("pyarrow.parquet", "parquet").ParquetFile(path) as file:
        _require_size(8 * file.metadata.num_rows * file.metadata.num_columns)
        return file.read().to_pandas()


_LOADERS: dict[str, Callable[[Path], object]] = {
    **dict.fromkeys([".xlsx", ".xlsm"], tabular.xlsx_sheets),
    **dict.fromkeys([".h5", ".hdf5", ".hdf"], _hdf5),
    **dict.fromkeys([".nc", ".nc4", ".cdf"], _netcdf),
    **dict.fromkeys([".parquet", ".pq"], _parquet),
    **{".xls": tabular.xls_sheets, ".npz": _npz, ".npy": _npy, ".mat": _mat},
}
