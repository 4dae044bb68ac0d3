"""From a path, a DataFrame or an xarray object to runs, by the kind of file."""

import bz2
import gzip
import importlib
import io
import lzma
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import scipy.io

from jid.io import tabular
from jid.io.arrays import MOST_NUMBERED, runs_among
from jid.io.datasets import hdf5_arrays, hdf5_datasets, runs_of_xarray
from jid.io.options import ReadOptions
from jid.io.series import Series
from jid.io.table import series_of
from jid.samples.samples import Samples

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

MAX_BYTES = 2_000_000_000
Runs = Sequence[Series | Samples]
_OPENERS = {".gz": gzip, ".bz2": bz2, ".xz": lzma}


def from_file(path: Path, options: ReadOptions) -> Runs:
    if not path.is_file():
        raise FileNotFoundError(f"{path}: there is no such file.")
    load = _LOADERS.get(path.suffix.lower(), _text)
    try:
        _require_size(path.stat().st_size)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                _require_size(sum(member.file_size for member in archive.infolist()))
        content = load(path)
    except MemoryError:
        raise
    # Each library has errors of its own for a damaged file.
    except Exception as error:
        raise ValueError(f"This {path.suffix} file cannot be read. {error!s:.300}") from None
    if isinstance(content, bytes):
        return series_of(tabular.text_table(content, options.decimal, options.encoding), options)
    if isinstance(content, dict) and load in (tabular.xlsx_sheets, tabular.xls_sheets):
        return series_of(tabular.sheet_table(content, options.sheet, options.decimal), options)
    if isinstance(content, dict):
        return runs_among(content, options)
    return from_object(content, options)


def from_object(source: "pd.DataFrame | Dataset | DataArray", options: ReadOptions) -> Runs:
    """A DataFrame's index counts as a column if it has a name or holds times."""
    if not isinstance(source, pd.DataFrame):
        return runs_of_xarray(source, options)
    timed = source.index.dtype.kind in "fmM" or source.index.inferred_type in ("date", "period")
    if any(source.index.names) or timed:
        names = [name or "time" for name in source.index.names]
        source = source.reset_index(names=names, allow_duplicates=True)
    source = source.set_axis(pd.RangeIndex(len(source), name="Row")).infer_objects()
    source.attrs = {}
    return series_of(source, options)


def _require_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"It holds over {MAX_BYTES:,} bytes, which is the limit.")


def _extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ValueError(f"It needs {module}: pip install 'jid[{extra}]'.") from None


def _text(path: Path) -> bytes:
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            members = [n for n in archive.namelist() if n[-1] != "/" and "__MACOSX" not in n]
            if len(members) != 1:
                raise ValueError("An archive must hold one file: unpack it, and give the files.")
            return archive.read(members[0])
    with _OPENERS.get(path.suffix.lower(), io).open(path, "rb") as file:
        content = file.read(MAX_BYTES + 1)
    _require_size(len(content))
    return content


def _numpy(path: Path) -> dict[str, object] | pd.DataFrame:
    with path.open("rb") as file:
        if not isinstance(array := np.load(file, allow_pickle=False), np.ndarray):
            return dict(array)
    if array.ndim > 2 or (array.ndim == 2 and min(array.shape) > MOST_NUMBERED):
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
    with _extra("h5py", "hdf5").File(path) as file:
        found = dict(hdf5_datasets(file, "", set()))
        _require_size(sum(dataset.nbytes for dataset in found.values()))
        parts = (hdf5_arrays(name, dataset) for name, dataset in found.items())
        return {name: array for part in parts for name, array in part.items()}


def _netcdf(path: Path) -> "Dataset":
    with _extra("xarray", "netcdf").open_dataset(path, decode_times=False) as dataset:
        _require_size(dataset.nbytes)
        return dataset.load()


def _parquet(path: Path) -> pd.DataFrame:
    with _extra("pyarrow.parquet", "parquet").ParquetFile(path) as file:
        _require_size(8 * file.metadata.num_rows * file.metadata.num_columns)
        flat = [field.name for field in file.schema_arrow if not field.type.num_fields]
        # pandas cannot rebuild every type that it notes, such as a list's.
        table = file.read(flat).to_pandas(ignore_metadata=True, integer_object_nulls=True)
        for index in (file.schema_arrow.pandas_metadata or {}).get("index_columns", ()):
            if isinstance(index, dict) and index["name"]:
                table[index["name"]] = index["start"] + index["step"] * np.arange(len(table))
        return table.rename(columns={"__index_level_0__": ""})


_LOADERS: dict[str, Callable[[Path], object]] = {
    **dict.fromkeys([".xlsx", ".xlsm"], tabular.xlsx_sheets),
    **dict.fromkeys([".h5", ".hdf5", ".hdf"], _hdf5),
    **dict.fromkeys([".nc", ".nc4", ".cdf"], _netcdf),
    **dict.fromkeys([".parquet", ".pq"], _parquet),
    **{".xls": tabular.xls_sheets, ".npz": _numpy, ".npy": _numpy, ".mat": _mat},
}
