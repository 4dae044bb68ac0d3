"""Time columns in doubt, workbooks, several runs in a table, and each kind of file."""

import bz2
import datetime
import gzip
import lzma
import sys
import zipfile

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import jid
from jid.cli import app

K = np.arange(40.0)
X = np.round(np.sin(K), 4)


def read(tmp_path, columns, index=False, **options):
    pd.DataFrame(columns).to_csv(tmp_path / "run.csv", index=index)
    return jid.read(tmp_path / "run.csv", **options)


def assert_holds(data, **expected):
    found = data.axes | data.variables
    assert list(found) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    "name", ["sampling_time", "Time_min", "SampleTime", "run time [h]", "T (s)"]
)
def test_names_of_the_time(name, tmp_path):
    assert_holds(read(tmp_path, {"step": K, name: K / 2, "x": X}), t=K / 2, step=K, x=X)


@pytest.mark.parametrize(
    "columns",
    [
        {"step": K, "T": 90 * np.exp(-K / 9)},
        {"step": K, "t": 90 * np.exp(-K / 9)},
        {"step": K, "T": 20 + K},
        {"T": 90 - 70 * np.exp(-K / 9), "x": X},
        {"t (°C)": 20 + K, "x": X},
        {"time_left": 99 - K, "x": X},
        {"sample_time": K, "reaction_time": K**2, "x": X},
    ],
)
def test_a_time_in_doubt_is_asked_for(columns, tmp_path):
    with pytest.raises(ValueError, match="with --time"):
        read(tmp_path, columns)


@pytest.mark.parametrize(
    ("layout", "start", "step"),
    [
        ("%Y%m", "2019-03-01", "MS"),
        ("%H%M%S", "2024-01-01 09:58:00", "10s"),
        ("%H%M%S", "2024-01-01 23:50:00", "1min"),
        ("%H%M%S", "2024-01-01 00:00:00", "10min"),
        ("%Y%m%d%H", "2024-02-28 20:00", "1h"),
        ("%H%M%S.%f", "2024-01-01 12:00:55", "250ms"),
        ("%Y%m%d%H%M", "2024-02-28 20:00", "1h"),
        ("%Y%m%d%H%M%S", "2024-12-31 23:59:40", "1s"),
        ("%I:%M:%S %p", "2024-01-01 23:50:00", "1min"),
    ],
)
def test_dates_and_clocks_in_digits(layout, start, step, tmp_path):
    stamps = pd.date_range(start, periods=40, freq=step)
    data = read(tmp_path, {"time": stamps.strftime(layout), "x": X})
    assert_holds(data, t=(stamps - stamps[0]).total_seconds(), x=X)


def test_numbers_that_only_may_be_clock_times(tmp_path):
    minutes = 120_000 + 100 * K
    with pytest.raises(ValueError, match="plain numbers or HHMMSS"):
        read(tmp_path, {"time": minutes, "x": X})
    assert_holds(read(tmp_path, {"time (hhmmss)": minutes, "x": X}), t=60 * K, x=X)
    assert_holds(read(tmp_path, {"time (ms)": minutes, "x": X}), t=minutes, x=X)
    assert_holds(read(tmp_path, {"time": 10_000 + 7 * K, "x": X}), t=10_000 + 7 * K, x=X)


def test_durations_past_a_day(tmp_path):
    for spelled in (pd.to_timedelta(2 * K, "h"), [f"{2 * k}:00:00" for k in range(40)]):
        assert_holds(read(tmp_path, {"time": spelled, "x": X}), t=7_200 * K, x=X)


@pytest.mark.parametrize("words", [(False, True), ("FALSE", "TRUE"), ("off", "On")])
def test_switches_are_inputs(words, tmp_path):
    on, x = K > 9, np.where(K > 9, 2 - 2 * np.exp(-(K - 10) / 8), 0)
    cells = [words[int(own)] for own in on]
    assert_holds(read(tmp_path, {"t": K, "x": x, "on": cells}), t=K, x=x, on=on)
    assert [each.target for each in jid.identify(tmp_path / "run.csv").equations] == ["dt(x)"]
    frame = pd.DataFrame({"t": K, "on": [None, *on[1:]]})
    assert_holds(jid.read(frame), t=K, on=[np.nan, *on[1:]])


def test_saved_indices_are_no_variables(tmp_path):
    frame = pd.DataFrame({"Unnamed: 0.1": K, "index": K, "time": K, "x": X}, index=3 * K[::-1])
    assert_holds(read(tmp_path, frame, index=True), t=K, x=X)
    assert_holds(read(tmp_path, pd.DataFrame({"x": X}, index=K / 2), index=True), t=K / 2, x=X)


def workbook(tmp_path, rows, change=lambda book: None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    change(book)
    book.save(tmp_path / "run.xlsx")
    return jid.read(tmp_path / "run.xlsx")


@pytest.mark.parametrize(
    ("origin", "step"),
    [
        (datetime.timedelta(hours=12), 0.00025),
        (datetime.timedelta(0), 5_400),
        (datetime.datetime(2024, 3, 12, 23, 59, 59), 0.1),
    ],
)
def test_a_workbooks_times_are_kept_whole(origin, step, tmp_path):
    rows = [[origin + datetime.timedelta(seconds=step * k), x] for k, x in zip(K, X, strict=True)]
    assert_holds(workbook(tmp_path, [["time", "x"], *rows]), t=step * K, x=X)


def test_a_workbook_with_a_date_beside_a_clock(tmp_path):
    stamps = pd.date_range("2024-03-12 20:00", periods=40, freq="2h")
    rows = [[own.date(), own.time(), x] for own, x in zip(stamps, X, strict=True)]
    assert_holds(workbook(tmp_path, [["date", "time", "x"], *rows]), t=7_200 * K, x=X)


def test_what_a_workbook_hides(tmp_path):
    rows = [["t", "x"], *map(list, zip(K, X, strict=True))]

    def hide(book):
        book.copy_worksheet(book.active).sheet_state = "hidden"

    assert_holds(workbook(tmp_path, rows, hide), t=K, x=X)
    with pytest.raises(ValueError, match="Sheet!C2 has no stored value"):
        workbook(tmp_path, [["t", "x", "y"], *([*row, "=B2*2"] for row in rows[1:])])
    with pytest.raises(ValueError, match="XFD1048576"):
        workbook(tmp_path, rows, lambda book: book.active.cell(1_048_576, 16_384, 1))


def replicates(label="replicate", labels=(1, 2, 3)):
    parts = [{label: own, "time": K, "x": X + k, "y": X * k} for k, own in enumerate(labels)]
    return pd.concat(map(pd.DataFrame, parts), ignore_index=True)


def assert_replicates(runs):
    assert len(runs) == 3
    for k, run in enumerate(runs):
        assert_holds(run, t=K, x=X + k, y=X * k)


@given(
    seed=st.integers(0, 99),
    label=st.sampled_from(["Subject ID", "run", "flask"]),
    long=st.booleans(),
)
def test_runs_and_long_format_in_any_row_order(seed, label, long):
    table = replicates(label, "abc")
    table = table.melt([label, "time"]) if long else table
    runs = jid.read(table.sample(frac=1, random_state=seed))
    assert_replicates([jid.Samples(run.axes, dict(sorted(run.variables.items()))) for run in runs])


def test_groupings_in_doubt_are_asked_for(tmp_path):
    with pytest.raises(ValueError, match="name their column with --run"):
        read(tmp_path, replicates("dose"))
    assert_replicates(read(tmp_path, replicates("dose"), run="Dose"))
    long = replicates()[:40].melt("time", ["x", "y"], "what", "level")
    with pytest.raises(ValueError, match="--run what or --names what"):
        read(tmp_path, long)
    assert_holds(read(tmp_path, long, names="what"), t=K, x=X, y=0 * X)
    assert_holds(read(tmp_path, long.assign(sd=1), names="what", values="level"), t=K, x=X, y=0 * X)
    with pytest.raises(ValueError, match="In the run 3: Too few samples"):
        read(tmp_path, replicates()[:85])


def test_runs_by_two_labels_a_merged_label_or_a_step(tmp_path):
    table = replicates()
    both = pd.concat([table.assign(strain="a"), table.assign(strain="b", x=0.0)])
    assert_replicates(read(tmp_path, both)[::2])
    merged = table.assign(replicate=table.replicate.mask(table.time > 0))
    assert_replicates(read(tmp_path, merged))
    assert_replicates(read(tmp_path, table.drop(columns="time"), dt=1))


def test_a_label_that_changes_within_a_run_does_not_split_it(tmp_path):
    columns = {"t": K, "value": X, "treatment": K // 5 % 2, "status": np.where(K % 7, "ok", "low")}
    assert_holds(read(tmp_path, columns), t=K, value=X, treatment=K // 5 % 2)


def test_runs_that_take_turns_on_one_clock(tmp_path):
    columns = {"t": K, "pot": [*"ab"] * 20, "x": K + 99 * (K % 2), "y": X}
    assert_holds(read(tmp_path, columns)[1], t=K[1::2], x=K[1::2] + 99, y=X[1::2])


def test_groups_and_structures_may_be_runs(tmp_path):
    runs = [{"t": K, "x": X + k, "y": X * k} for k in range(3)]
    hdf5(tmp_path / "a.h5", {f"run{k}/{n}": v for k in range(3) for n, v in runs[k].items()})
    structures = np.array([tuple(run.values()) for run in runs], [(name, "O") for name in "txy"])
    scipy.io.savemat(tmp_path / "a.mat", {"log": structures})
    assert_replicates(jid.read(tmp_path / "a.h5"))
    assert_replicates(jid.read(tmp_path / "a.mat"))
    labels = {"subject": [*"abc"], "variable": [*"xy"], "time": K}
    assert_replicates(jid.read(xr.DataArray([[run["x"], run["y"]] for run in runs], labels)))


def test_the_command_fits_all_runs_of_a_table(tmp_path):
    parts = [{"pot": k, "t": K, "x": k * np.exp(-K / 10)} for k in (1, 2)]
    pd.concat(map(pd.DataFrame, parts)).to_csv(tmp_path / "pots.csv")
    command = ["identify", str(tmp_path / "pots.csv"), "--run", "pot", "-e", "dt(x) ~ x"]
    assert (
        "Read 2 runs, 80 samples of x\n\ndt(x) = -0.1*x" in CliRunner().invoke(app, command).stdout
    )


def test_a_step_logged_twice_keeps_the_later_row(tmp_path):
    rows = np.r_[:21, 20:40]
    twice = {"t": K[rows], "x": X[rows], "q": np.arange(41) > 20}
    assert_holds(read(tmp_path, twice), t=K, x=X, q=K >= 20)


def matlab_73(path, arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            file[name] = np.atleast_2d(array).T
            file[name].attrs["MATLAB_class"] = np.bytes_("char" if name == "note" else "double")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def zipped(path, text):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("run.csv", text)


FRAME = pd.DataFrame({"t": K, "x": X})
TEXT = FRAME.to_csv(index=False).encode()
WRITERS = {
    "run.csv.gz": lambda path: path.write_bytes(gzip.compress(TEXT)),
    "run.csv.bz2": lambda path: path.write_bytes(bz2.compress(TEXT)),
    "run.txt.xz": lambda path: path.write_bytes(lzma.compress(TEXT)),
    "run.zip": lambda path: zipped(path, TEXT),
    "run.parquet": FRAME.set_index("t").to_parquet,
    "run.npy": lambda path: np.save(path, FRAME.to_records(index=False)),
    "struct.mat": lambda path: scipy.io.savemat(path, {"log": {"t": K, "sensors": {"x": X}}}),
    "new.mat": lambda path: matlab_73(path, {"log/t": K, "log/x": X, "note": K.astype("u2")}),
    "run.h5": lambda path: hdf5(path, {"time": K, "sensors/x": X, "note": "text"}),
    "compound.h5": lambda path: hdf5(path, {"log": FRAME.to_records(index=False)}),
    "run.nc": FRAME.set_index("t").to_xarray().to_netcdf,
}


@pytest.mark.parametrize("name", WRITERS)
def test_kinds_of_file(name, tmp_path):
    WRITERS[name](tmp_path / name)
    assert_holds(jid.read(tmp_path / name), t=K, x=X)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:60])
    with pytest.raises(ValueError, match="cannot be read"):
        jid.read(tmp_path / name)


def test_a_bare_matrix_is_a_table_without_a_header(tmp_path):
    for matrix in (np.c_[K, X], np.array([K, X])):
        np.save(tmp_path / "run.npy", matrix)
        assert_holds(jid.read(tmp_path / "run.npy"), t=K, x1=X)


def test_fields_keep_their_orientation(tmp_path):
    u, stamps = np.outer(K, X), pd.date_range("2024-01-01", periods=40, freq="1min")
    matlab_73(tmp_path / "field.mat", {"x": K, "t": K, "u": u})
    assert_holds(jid.read(tmp_path / "field.mat", axes=["x", "t"]), x=K, t=K, u=u)
    field = xr.DataArray(u[::-1], {"depth": K[::-1], "time": stamps}, name="u")
    assert_holds(jid.read(field), depth=K, t=60 * K, u=u)
    field.expand_dims(replicate=2).to_netcdf(tmp_path / "field.nc")
    assert_holds(jid.read(tmp_path / "field.nc")[1], depth=K, t=60 * K, u=u)


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        ("a.h5", "h5py", "hdf5"),
        ("a.nc", "xarray", "netcdf"),
        ("a.parquet", "pyarrow.parquet", "parquet"),
    ],
)
def test_a_missing_extra_is_named(name, module, extra, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / name).write_bytes(b"")
    with pytest.raises(ValueError, match=rf"pip install 'jid\[{extra}\]'"):
        jid.read(tmp_path / name)


def test_compressed_text_has_the_same_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("jid.io.formats.MAX_BYTES", 1_000)
    (tmp_path / "run.gz").write_bytes(gzip.compress(100 * TEXT[:20]))
    with pytest.raises(ValueError, match="over 1,000 bytes"):
        jid.read(tmp_path / "run.gz")
