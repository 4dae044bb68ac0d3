"""Files as people save them give the values of the clean one, or a message that names the cause."""

import numpy as np
import pandas as pd
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st

import jid
from jid.io.tabular import text_table

T = 90.0 * np.arange(12)
X, SPEED = np.round(np.sin(T), 4), np.round(2500 * np.cos(T), 2)
STAMPS = pd.Timestamp("2024-03-12 23:50") + pd.to_timedelta(T, unit="s")


def table(header="time (s),x,speed [m/s]", separator=",", row="{t}|{x}|{v}", end="\n", times=T):
    rows = [
        row.format(t=t, x=x, v=v).replace("|", separator)
        for t, x, v in zip(times, X, SPEED, strict=True)
    ]
    return end.join([header, *rows, ""])


def stamped(layout, **options):
    return table("when,x,speed", times=STAMPS.strftime(layout), **options)


def read(tmp_path, content, name="run.csv", **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return jid.read(tmp_path / name, **options)


def assert_clean(data):
    assert data.axis_names + data.variable_names == ("t", "x", "speed")
    np.testing.assert_array_equal([data.axes["t"], *data.variables.values()], [T, X, SPEED])


SAME = {
    "plain": table(),
    "windows": table(end="\r\n").encode("utf-8-sig"),
    "utf-16": table("Time\tx\tspeed", "\t").encode("utf-16"),
    "cp1252": table("time (s),x (°C),speed (µm/s)").encode("cp1252"),
    "comments and a title": "# rig 2\nTrial of 12 March, morning\nRate,0.011\n\n" + table(),
    "title with separators": "Results,,\n,,\n" + table() + ",,\nEnd of export\n",
    "title with an open quote": '"Run 3, tank A\n' + table(),
    "the same above a quoted header": '"Run 3\n' + table('"t","x","speed"'),
    "a line break in the header": table('"time\n(s)",x,speed'),
    "minutes and seconds": table(
        "t (mm:ss),x,speed", times=[f"{t // 60:.0f}:{t % 60:02.0f}" for t in T]
    ),
    "printed by pandas": pd.DataFrame({"t": T, "x": X, "speed": SPEED}).to_string(),
    "a rule under the header": table("t x speed\n--- --- -----", " "),
    "units in a second comment": table("# t x speed\n# s degC m/s", " "),
    "a unit of two words": table("t x (deg C) speed", " "),
    "notes between spaces": table("t x speed note", " ", "{t}|{x}|{v}|all is well"),
    "timestamps between spaces": table("when x speed", " ", times=STAMPS.strftime("%F %T")),
    "a count below the table": table("t;x;speed", ";") + "12 rows written\n",
    "decimal commas": table("time;x;speed", ";").replace(".", ","),
    "thousands": table("t;x;speed", ";", "{t}|{x}|{v:,}").translate(str.maketrans(",.", ".,")),
    "quoted": table('"time, s","x","speed"', row='"{t}"|"{x}"|"{v:,}"'),
    "trailing separators": table("t,x,speed,", row="{t}|{x}|{v}|", end="\n\n"),
    "units row": table("time,x,speed\ns,V,m/s"),
    "units in cells": table(row="{t} s|{x}|{v} m/s"),
    "savetxt": table("# t x speed", "  ", "  {t:e}|{x:e}|{v:e}"),
    "exponents": table("t;x;speed", ";", "{t}|{x}|{v:.5e}").replace(".", ","),
    "spaces and decimal commas": table("time (s) x speed (m/s)", " ").replace(".", ","),
    "label column": table("site,t,x,speed", row='"a\nb, 3"|{t}|{x}|{v}'),
    "newest first": "t,x,speed\n" + "\n".join(table().splitlines()[:0:-1]),
    "repeated header and row": table() + "\n".join(table().splitlines()[::12]),
    "iso": stamped("%Y-%m-%dT%H:%M:%SZ"),
    "day first": stamped("%d.%m.%Y %H:%M:%S"),
    "month first": stamped("%m/%d/%y %I:%M:%S %p"),
    "clock past midnight": stamped("%H:%M:%S"),
    "date and time apart": table("date,time,x,speed", times=STAMPS.strftime("%d %b %Y,%H:%M:%S")),
    "separators in a note": table("t,x,speed,note", row="{t}|{x}|{v}|a;b;c;d"),
    "tabs and spaces": table("t x\tspeed", row="{t} {x}\t{v}"),
    "numbered with a hash": table("#,t,x,speed", times=[f"{k},{t}" for k, t in enumerate(T)]),
    "R's row numbers": table("t x speed", " ", times=[f'"{k}" {t}' for k, t in enumerate(T, 1)]),
    "digits apart": table("date,time,x,speed", times=STAMPS.strftime("%Y%m%d,%H%M%S")),
    "pandas index": pd.DataFrame({"t": T, "x": X, "speed": SPEED}).to_csv(),
}


@pytest.mark.parametrize("name", SAME)
def test_spellings_of_one_table(name, tmp_path):
    assert_clean(read(tmp_path, SAME[name]))


@pytest.mark.parametrize("mark", ["NaN", "--", "n.a.", "None"])
def test_a_missing_value_between_spaces_has_the_same_marks_as_elsewhere(mark, tmp_path):
    found = read(tmp_path, table("t x speed", " ").replace("0.894", mark)).variables
    np.testing.assert_allclose(found["x"], np.where(X == 0.894, np.nan, X))
    np.testing.assert_allclose(found["speed"], SPEED)


REFUSED = {
    "": "no table of numbers",
    table().replace("0.894", "about 1"): "Line 3, column 'x': 'about 1' is not a number",
    table().replace("\n0.0,", "\n#REF!,"): "Line 2, column 'time",
    table().replace("\n180.0,", "\n90.0,"): "the time 90 comes twice",
    table().replace("\n180.0,", "\n10.0,"): "Line 4: the time goes back",
    table().replace("\n180.0,", "\n,"): "Line 4 has values but no time",
    table().replace(".", ","): "more values than the header",
    table(times=[f"00:{5 * k:02}" for k in range(12)]): "may be h:m or m:s",
    table(row="{t}|{x} V|{v}").replace("0.894 V", "894 mV"): "'0.0 V' is not a number",
    table("time my x speed", " "): "4 words, but the rows have 3",
    table("t x speed", " ").replace(" 0.894", ""): "Line 3 lacks a value",
    table("t;N", ";", "{t:.0f}|{t:.0f}").replace(";990", ";1.204"): "decimal point or thousands",
    table() + "".join(f"{2000 + k},<LOQ,1\n" for k in range(20)): "'<LOQ' is not a number",
    table("a,b,c"): "Name one of a, b, c with --time",
    table("t\tx", "\t", "{t:.0f}|1,{t:03.0f}"): "decimal comma or thousands",
    table("date,x,v", times=[f"01/{k + 1:02}/2024" for k in range(12)]): "the day or the month",
}


@pytest.mark.parametrize("content", REFUSED, ids=REFUSED.values())
def test_what_cannot_be_read_names_its_cause(content, tmp_path):
    with pytest.raises(ValueError, match=REFUSED[content]):
        read(tmp_path, content)


def test_columns_that_line_up_may_have_blanks_and_names_of_several_words(tmp_path):
    text = table("Time (s)  Sample A  Sample B", " ", "{t:8}|{x:9}|{v:9}").replace("0.894", " " * 5)
    data = read(tmp_path, text)
    np.testing.assert_array_equal(data.variables["Sample_A"], np.r_[0, np.nan, X[2:]])
    np.testing.assert_array_equal(data.variables["Sample_B"], SPEED)


@given(st.sets(st.tuples(st.integers(0, 11), st.integers(1, 2)), max_size=9), st.booleans())
def test_blank_cells_of_a_printed_table_stay_in_their_columns(blanks, labelled):
    frame = pd.DataFrame({"t": T, "x": X, "speed": SPEED} | {"site": "north pond"})
    for place in blanks:
        frame.iloc[place] = np.nan
    text = frame.iloc[:, : 3 + labelled].to_string(index=False, na_rep="")
    found = text_table(text.encode(), None)
    np.testing.assert_array_equal(found[["t", "x", "speed"]], frame[["t", "x", "speed"]])


@pytest.mark.parametrize("spelling", ["({t})", "{t}-"])
def test_negative_numbers_as_a_spreadsheet_writes_them(spelling, tmp_path):
    data = read(tmp_path, table(row=f"{{t}}|{spelling}|{{v}}"))
    np.testing.assert_array_equal(data.variables["x"], -T)


def test_sodium_is_no_missing_value_and_sensors_that_agree_stay_apart(tmp_path):
    assert read(tmp_path, table("time,Na,K")).variable_names == ("Na", "K")
    long = pd.DataFrame(
        {"time": np.arange(20.0), "sensor": ["a", "b"] * 10, "reading": np.arange(20.0)}
    )
    assert jid.read(long).variable_names == ("a", "b")


def test_options_settle_the_time(tmp_path):
    assert_clean(read(tmp_path, table("Phase (s),x,speed"), time="phase"))
    assert_clean(read(tmp_path, table("x,speed", row="{x}|{v}"), dt=90))
    assert read(tmp_path, table("")).variable_names == ("x1", "x2")
    dates = table("date,x,v", times=[f"01/{k + 1:02}/2024" for k in range(12)])
    assert read(tmp_path, dates, day_first=False).axes["t"][1] == 86_400


def test_headers_get_usable_names_and_cells_may_be_missing(tmp_path):
    header = "time (days),algae (10^6 cells/ml),egg-ratio,T (in),T (out),2nd"
    data = read(tmp_path, table(header, row="{t}|{x}|{v}|1|2|3").replace("0.894", "N/A"))
    assert data.variable_names == ("algae", "egg_ratio", "T_in", "T_out", "x2nd")
    np.testing.assert_array_equal(data.variables["algae"], np.r_[0, np.nan, X[2:]])


def test_frames_workbooks_and_arrays(tmp_path):
    frame = pd.DataFrame({"x": X, "speed (m/s)": SPEED}, index=STAMPS)
    assert_clean(jid.read(frame))
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        pd.DataFrame({"Notes": ["none"]}).to_excel(book, sheet_name="Read me")
        frame.to_excel(book, sheet_name="Run", startrow=2, startcol=1, index_label="Date")
    np.savez(tmp_path / "run.npz", t=T, x=X, speed=SPEED, note="text")
    scipy.io.savemat(tmp_path / "run.mat", {"Time": T, "x": X, "speed": SPEED})
    for name in ("book.xlsx", "run.npz", "run.mat"):
        assert_clean(jid.read(tmp_path / name))


def test_fields_find_their_axes(tmp_path):
    u = np.outer(np.arange(9.0), X)
    scipy.io.savemat(tmp_path / "field.mat", {"tt": T, "uu": u + 0j, "x": np.arange(9), "nu": 0.1})
    data = jid.read(tmp_path / "field.mat")
    assert (data.axis_names, data.variables["nu"]) == (("x", "t"), 0.1)
    np.testing.assert_array_equal(data.variables["uu"], u)
    np.savez(tmp_path / "square.npz", x=T, t=T, u=np.eye(12))
    with pytest.raises(ValueError, match="--axes x,t"):
        jid.read(tmp_path / "square.npz")
    assert jid.read(tmp_path / "square.npz", axes=["t", "x"]).axis_names == ("t", "x")


def test_a_field_may_run_backwards_on_a_meshgrid_with_a_coefficient_along_one_axis(tmp_path):
    x = np.arange(9.0)
    grids = np.meshgrid(x[::-1], T)
    np.savez(tmp_path / "field.npz", X=grids[0], t=grids[1], u=grids[0] * grids[1], k=x[::-1] ** 2)
    data = jid.read(tmp_path / "field.npz")
    assert (data.axis_names, data.variable_names) == (("t", "x"), ("u", "k"))
    np.testing.assert_array_equal(data.axes["x"], x)
    np.testing.assert_array_equal(data.values, [np.outer(T, x), np.tile(x**2, (len(T), 1))])


def test_nothing_is_unpickled(tmp_path):
    np.savez(tmp_path / "run.npz", t=T, x=np.array([{}] * 12))
    with pytest.raises(ValueError, match="cannot be read"):
        jid.read(tmp_path / "run.npz")


def test_a_temperature_is_not_the_time(tmp_path):
    data = read(tmp_path, "Time (s),T (C)\n" + "".join(f"{t},{90 - t / 20}\n" for t in T))
    np.testing.assert_array_equal([data.axes["t"], data.variables["T"]], [T, 90 - T / 20])


def test_each_channel_may_have_its_own_time_column(tmp_path):
    rows = "".join(f"{t},{x},{t + 45},{v}\n" for t, x, v in zip(T, X, SPEED, strict=True))
    data = read(tmp_path, "Time,x,Time,speed\n" + rows)
    np.testing.assert_array_equal(data.axes["t"], 45 * np.arange(24))
    np.testing.assert_array_equal(
        [data.variables["x"][::2], data.variables["speed"][1::2]], [X, SPEED]
    )


def test_dates_written_as_numbers(tmp_path):
    days = pd.date_range("2024-01-25", periods=12).strftime("%Y%m%d")
    assert set(np.diff(read(tmp_path, table("date,x,v", times=days)).axes["t"])) == {86_400}


def test_an_exponent_that_all_cells_share_is_no_unit(tmp_path):
    data = read(tmp_path, table(row="{t}|{x}e+03|{v}").replace("0.894e+03", "-"))
    np.testing.assert_allclose(data.variables["x"], np.r_[0, np.nan, 1e3 * X[2:]])
