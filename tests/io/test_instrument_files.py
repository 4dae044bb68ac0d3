"""Files as instruments write them: calendars in digits, settings, repeats, and attributes."""

import io

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import jid
from jid.cli import app
from jid.io.read import read_series
from jid.io.tabular import text_table

K = np.arange(30.0)
Y = np.round(5 + 70 * np.exp(-K / 8), 3)


@pytest.fixture
def read(tmp_path):
    def saved(*lines, end="\n", saved_as="utf-8", **options):
        (tmp_path / "log.txt").write_bytes(("\n".join(lines) + end).encode(saved_as))
        return jid.read(tmp_path / "log.txt", **options)

    return saved


def rows(times, pattern="{},{:.3f}"):
    return [pattern.format(*cells) for cells in zip(times, Y, strict=True)]


def assert_holds(data, **expected):
    found = data.axes | data.variables
    assert list(found) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-12, atol=1e-9)


@pytest.mark.parametrize(
    ("header", "layout", "start", "step"),
    [
        ("Date", "%Y.%m", "2020-01-01", "MS"),
        ("year", "%Y.%m", "1998-06-01", "MS"),
        ("week", "%G%V", "2020-09-07", "7D"),
        ("week", "%G%V", "2023-02-06", "7D"),
        ("time", "%G%V", "2023-09-04", "7D"),
        ("when", "%G-W%V", "2020-09-07", "7D"),
        ("week", "%G-%V", "2024-01-01", "7D"),
        ("date", "%m.%Y", "2020-01-01", "MS"),
        ("year,month,day", "%Y,%B,%d", "2024-02-20", "D"),
        ("year,doy,hhmm", "%Y,%j,%H%M", "2023-12-31", "90min"),
        ("date,time,half", "%F,%I:%M:%S,%p", "2024-02-28", "h"),
        ("time", "%F %T +0000 UTC", "2024-03-09", "h"),
        ("date", "%y%m%d", "2024-02-10", "D"),
        ("date", "%d%m%Y", "2024-02-10", "D"),
        ("date", "%Y%j", "2023-12-20", "D"),
        ("Date (UTC)", "%Y%m%d", "2023-12-20", "D"),
        ("time (min.sec)", "%M.%S", "2024-01-01", "45s"),
        ("min.sec", "%M.%S", "2024-01-01", "10s"),
        ("date", "%d/%m/%y", "1967-06-15", "40D"),
        ("date", "%d-%b-%y", "1999-06-15", "20D"),
        ("time", "%F %I:%M:%S %p", "2024-03-09", "h"),
        ("time", "%m/%d/%Y %I:%M %p", "2024-03-12 12:00", "h"),
        ("time", "%I:%M %p", "2024-03-12 23:00", "10min"),
        ("time", "%F %T UTC", "2024-03-09", "h"),
        ("time", "%a %b %d %T EST %Y", "2023-12-31 12:00", "h"),
        ("time", "%T,123", "2024-03-09 13:24:48", "s"),
        ("time", "%T:%f", "2024-03-09 13:24:48", "75ms"),
        ("year,month", "%Y,%m", "2019-03-01", "MS"),
        ("Day,Month,Year", "%d,%m,%y", "1999-12-20", "D"),
        ("YY,MM,DD,hh,mm", "%Y,%m,%d,%H,%M", "2023-12-31 20:00", "20min"),
        ("yyyy,mm,dd,hh,mi,ss", "%Y,%m,%d,%H,%M,%S", "2024-01-01 09:00", "90s"),
        ("year,doy,hour", "%Y,%j,%H", "2023-12-31", "3h"),
        ("year,week", "%G,%V", "2020-09-07", "7D"),
        ("year,month,day,time", "%Y,%m,%d,%H:%M", "2024-02-28", "3h"),
        ("date,hour", "%F,%H", "2024-02-28", "3h"),
        ("day,time", "%j,%T", "2024-01-01", "3h"),
        ("date", "%b-%d", "2019-12-20", "D"),
        ("date", "%d %b", "2019-10-01", "7D"),
        ("date", "%d.%m", "2021-03-16", "D"),
        ("date", "%m.%d", "2021-03-16", "D"),
        *(("date", "%-d.%-m", f"2021-{month}-16", "D") for month in (3, 9, 10, 12)),
        ("date", "%-d.%-m", "2021-09-16", "5D"),
        ("weekday,time", "%a,%T", "2024-03-09 08:00", "25h"),
        ("week", "%-V/%G", "2024-01-01", "7D"),
        ("week", "%d/%m", "2021-03-09", "7D"),
        ("time (min)", "%-M:%S", "2024-01-01 00:01:30", "min"),
        ("time", "%d.%m", "2020-10-01", "7D"),
        ("date", "%d/%m", "2020-02-15", "D"),
        ("date (dd.mm)", "%d.%m", "2021-03-01", "D"),
        ("time", "%a %b %d %T", "2021-12-30", "3h"),
        ("month,day", "%m,%d", "2019-12-20", "D"),
        ("month", "%b-%y", "2019-11-01", "MS"),
        ("month", "%y-%b", "2019-11-01", "MS"),
        ("month", "%m/%y", "1998-06-01", "QS"),
        ("date", "%d%b%Y", "2020-03-01", "D"),
        ("date", "%y-%b-%d", "2019-12-20", "D"),
        ("time", "%Y%m%d %H:%M", "2019-12-30", "3h"),
        ("time", "%d/%m/%Y - %I %p", "2019-12-30", "3h"),
        ("date,time", "%F,%T", "2019-12-20", "D"),
        ("hour,minute,second", "%H,%M,%S", "2024-01-01 23:58", "10s"),
    ],
)
def test_spellings_of_the_time(header, layout, start, step, read):
    stamps = pd.date_range(start, periods=30, freq=step)
    data = read(f"{header},y", *rows(stamps.strftime(layout)))
    assert_holds(data, t=(stamps - stamps[0]).total_seconds(), y=Y)


@pytest.mark.parametrize(
    ("layout", "step"),
    [
        *((layout, "7D") for layout in ("%Y,%m,%d", "%d,%m,%Y", "%m,%d,%Y")),
        *((layout, "3h") for layout in ("%Y,%m,%d,%H", "%Y,%m,%d,%H,%M", "%d,%m,%Y,%H:%M")),
    ],
)
def test_a_date_in_columns_needs_no_header(layout, step, read):
    stamps = pd.date_range("2019-12-30", periods=30, freq=step)
    data = read(*rows(stamps.strftime(layout)))
    assert_holds(data, t=(stamps - stamps[0]).total_seconds(), x1=Y)


@pytest.mark.parametrize(
    "spelling", ["Q{} {}", "Q{}-{}", "q{}/{}", "{}Q{}", "{}/{}", "{1}-{0}", "{1}:{0}", "Q{},{}"]
)
def test_spellings_of_a_quarter(spelling, read):
    stamps = pd.date_range("2019-04-01", periods=30, freq="QS")
    header = "quarter,year,y" if "," in spelling else "quarter,y"
    data = read(header, *rows(spelling.format(x.quarter, x.year) for x in stamps))
    assert_holds(data, t=(stamps - stamps[0]).total_seconds(), y=Y)


@pytest.mark.parametrize(
    ("header", "layout", "stated"),
    [
        ("time", "%M:%S", "mm:ss"),
        ("time", "%M:%S", "%M:%S"),
        ("time", "%M:%S.0", "mm:ss"),
        ("date,time", "%d.%m.%Y,%H.%M.%S", "%d.%m.%Y %H.%M.%S"),
        ("time,date", "%H.%M.%S,%y/%m/%d", "%y/%m/%d %H.%M.%S"),
        ("date,time", "%d%m%y,%H%M%S", "ddmmyy hhmmss"),
    ],
)
def test_the_layout_that_a_refusal_asks_for_settles_it(header, layout, stated, read):
    stamps = pd.date_range("2021-09-20 23:53", periods=30, freq="200s")
    lines = f"{header},y", *rows(stamps.strftime(layout))
    with pytest.raises(ValueError, match="--time-format"):
        read(*lines)
    assert_holds(read(*lines, time_format=stated), t=200 * K, y=Y)


@pytest.mark.parametrize(
    ("header", "date", "clock"),
    [
        ("Datum,Uhrzeit", "%d.%m.%Y", "%H.%M"),
        ("Date,Clock", "%Y%m%d", "%H%M"),
        ("date,time", "%m/%d/%Y", "%I:%M:%S %p"),
        ("date,time", "%y%j", "%H:%M:%S"),
    ],
)
def test_one_layout_covers_two_columns(header, date, clock, read):
    stamps = pd.date_range("2023-12-20 08:00", periods=30, freq="25h")
    lines = rows(stamps.strftime(f"{date},{clock}"))
    assert_holds(read(f"{header},y", *lines, time_format=f"{date} {clock}"), t=90_000 * K, y=Y)


def test_a_spreadsheets_count_of_days_goes_with_the_clock(read):
    lines = rows(f"{45_360 + k:.0f},08:{k:02.0f}:00" for k in K)
    assert_holds(read("date,time,y", *lines), t=86_460 * K, y=Y)


@pytest.mark.parametrize("step", ["D", "7D"])
@pytest.mark.parametrize("start", ["2021-03-10", "2021-03-27", "2021-09-03", "2021-12-20"])
def test_a_day_that_lost_its_zero_is_placed_by_its_neighbours(start, step, read):
    stamps = pd.date_range(start, periods=30, freq=step)
    data = read("date,y", *rows(stamps.strftime("%-m.%-d")), time_format="mm.dd", year=2021)
    assert_holds(data, t=(stamps - stamps[0]).total_seconds(), y=Y)


def test_days_and_months_that_happen_to_rise_are_not_taken_for_numbers(read):
    lines = [
        "date,y",
        *(f"{x},1" for x in ["2.3", "9.3", "20.3", "21.4", "22.4", "25.4", "26.5", "28.5", "30.6"]),
    ]
    with pytest.raises(ValueError, match=r"DD\.MM"):
        read(*lines)
    assert read(*lines, day_first=True).axes["t"][-1] == 120 * 86_400


def test_a_damaged_first_row_is_no_row_of_units(read):
    with pytest.raises(ValueError, match="Line 2"):
        read("time,y", "1,#DIV/0!", *rows(K + 2))


@pytest.mark.parametrize("step", [1_013, 1_400])
def test_a_column_of_ms_that_keeps_pace_belongs_to_the_clock(step, read):
    lines = rows(f"14:05:{step * k // 1_000:02.0f},{step * k % 1_000:.0f}" for k in K)
    assert_holds(read("time,ms,y", *lines), t=step * K / 1_000, y=Y)


def test_a_layout_in_the_row_of_units_counts(read):
    assert_holds(read("time,y", "mm:ss,V", *rows(f"{k + 1:02.0f}:30" for k in K)), t=60 * K, y=Y)


def test_readings_below_a_limit_are_refused_however_many(read):
    with pytest.raises(ValueError, match="Line 5, column 'z'"):
        read("t,z,y", *rows(f"{k},{k if k < 3 else '<0.05'}" for k in K))


def test_a_title_of_as_many_words_as_a_row_does_not_choose_the_separator(read):
    stamps = pd.date_range("2024-03-19", periods=30, freq="h").strftime("%m/%d/%y %I:%M:%S %p")
    lines = rows(f"{k},{stamp}" for k, stamp in enumerate(stamps, 1))
    data = read('"Plot Title: pond"', '"#","Date Time, GMT-04:00","y"', *lines)
    assert_holds(data, t=3_600 * K, y=Y)


def test_long_steps_of_a_clock_are_not_read_backwards(read):
    with pytest.raises(ValueError, match="goes back"):
        read("time,y", *rows(f"{13 * k % 24:02.0f}:00:00" for k in K))


@pytest.mark.parametrize("units", ["s,1", "[s],[1]", "s,1/s", "h,10^6"])
def test_a_row_of_units_may_look_like_data_or_names(units, read):
    assert_holds(read("time,y", units, *rows(K)), t=K, y=Y)


@pytest.mark.parametrize(
    "spread", [" ± 0.1", "±2%", " +/- 1e-3 mg", " (0.1)", "(12)", " (4.1-6.0)"]
)
def test_a_reading_may_carry_its_spread(spread, read):
    assert_holds(read("time,y", *rows(K, "{},{:.3f}" + spread)), t=K, y=Y)


def test_readings_near_2000_are_no_years(read):
    lines = rows(f"{k + 1:.0f},1,{2_000 + k // 9:.0f}" for k in K)
    assert_holds(read(*lines), t=K + 1, x1=1 + 0 * K, x2=2_000 + K // 9, x3=Y)


@pytest.mark.parametrize(
    ("header", "layout", "days", "asked", "options"),
    [
        *(
            ("date,y", layout, K + K**2 // 9, "--year", {"year": 2019})
            for layout in ("%b-%d", "%d.%m", "%d/%m")
        ),
        ("date,y", "%b-%d", 31 * K, "--time-format", {"year": 2019, "time_format": "%b-%d"}),
        ("", "01,%m,%Y", 31 * K, "--day-first", {"day_first": True}),
    ],
)
def test_dates_in_doubt_are_settled_by_an_option(header, layout, days, asked, options, read):
    stamps = pd.Timestamp("2019-12-01") + pd.to_timedelta(days, "D")
    lines = header, *rows(stamps.strftime(layout))
    with pytest.raises(ValueError, match=asked):
        read(*lines)
    stamps = stamps if header else stamps.to_period("M").start_time
    np.testing.assert_array_equal(
        read(*lines, **options).axes["t"], (stamps - stamps[0]).total_seconds()
    )


def test_a_run_that_starts_again_has_not_passed_midnight(read):
    clocks = [f"{40 * k // 60}:{40 * k % 60:02}:00" for k in range(30)]
    for run in read("ID,time,y", *rows(clocks, "1,{},{}"), *rows(clocks, "2,{},{}")):
        assert_holds(run, t=2_400 * K, y=Y)


def test_whole_numbers_are_no_minutes_with_seconds():
    table = pd.DataFrame({"run": K // 15, "time": np.r_[1_320 + 7 * K[:15], 7 * K[:15]], "y": Y})
    assert_holds(jid.read(table)[1], t=7 * K[:15], y=Y[15:])


@pytest.mark.parametrize(("layout", "step"), [("%T", "5min"), ("%T", "45min"), ("%d-%b", "D")])
def test_variables_that_follow_each_other_share_their_days_and_years(layout, step, read):
    stamps = pd.date_range("2023-12-25 23:00", periods=30, freq=step)
    a, b = (rows(stamps.strftime(layout), f"{{}},{name},{{}}") for name in "ab")
    seconds = (stamps - stamps[0]).total_seconds()
    assert_holds(read("time,variable,value", *a, *b), t=seconds, a=Y, b=Y)


def test_seasons_are_years_and_ratios_are_no_dates(read):
    seasons = [f"{2000 + k}/{k + 1:02}" for k in range(30)]
    starts = pd.date_range("2000", periods=30, freq="YS")
    assert_holds(read("year,y", *rows(seasons)), t=(starts - starts[0]).total_seconds(), y=Y)
    cells = (f"08:{k:02}:00,1/{20 + k // 15}" for k in range(30))
    assert_holds(read("time,dilution,y", *rows(cells)), t=60 * K, y=Y)


def test_a_label_is_no_date(read):
    clocks = pd.date_range("2024-03-09 08:00", periods=30, freq="min").strftime("%T")
    for run in read("ID,time,y", *rows(clocks, "01-01,{},{}"), *rows(clocks, "01-02,{},{}")):
        assert_holds(run, t=60 * K, y=Y)


def test_a_label_is_the_same_however_its_accents_are_encoded(read):
    lines = rows(K, "Zo\u00eb,{},{}")[:9] + rows(K, "Zoe\u0308,{},{}")[9:]
    assert_holds(read("subject,time,y", *lines), t=K, y=Y)


def test_a_raised_digit_is_no_plain_one(read):
    with pytest.raises(ValueError, match="Line 32, column 'y': '10³' is not a number"):
        read("time,y", *TABLE, "15,10³")


def test_a_clock_that_runs_newest_first_may_pass_midnight(read):
    stamps = pd.date_range("2024-03-09 23:00", periods=30, freq="10min")
    assert_holds(read("time,y", *rows(stamps.strftime("%T"))[::-1]), t=600 * K, y=Y)


@pytest.mark.parametrize("layout", ["%F %T %Z", "%d.%m.%Y %T %z", "%F %T Europe/Berlin"])
def test_the_clocks_go_back_in_autumn(layout, read):
    stamps = pd.date_range("2023-10-28 22:00", periods=30, freq="30min", tz="Europe/Berlin")
    assert_holds(read("time,y", *rows(stamps.strftime(layout))), t=1_800 * K, y=Y)


def test_weeks_as_epidemiologists_count_them(read):
    for year, last in ((2014, 53), (2015, 52)):
        weeks = [*(100 * year + np.arange(last - 9, last + 1)), *(100 * year + 101 + K[:20])]
        assert_holds(read("week,y", *rows(map(int, weeks))), t=604_800 * K, y=Y)


@pytest.mark.parametrize(
    ("header", "times"),
    [
        ("Date", np.round(2020 + K / 12, 2)),
        ("year", 1990.5 + K),
        ("week", K + 1),
        ("time (min)", K / 4),
        ("time", 1.7e9 + 60 * K),
        ("date", 45_000 + K),
        ("time", np.r_[0, 0.25, 0.5, 1 + K[:27]]),
    ],
)
def test_plain_numbers_stay(header, times, read):
    assert_holds(read(f"{header},y", *rows(times)), t=times, y=Y)


@pytest.mark.parametrize(
    ("layout", "step", "time_format"),
    [
        ("%M.%S", "15s", "mm.ss"),
        ("%H.%M", "20min", "hh.mm"),
        ("%M:%S", "5s", "mm:ss"),
        ("%y-%m-%d", "D", "%y-%m-%d"),
    ],
)
def test_times_in_doubt_are_settled_by_their_format(layout, step, time_format, read):
    stamps = pd.date_range("2024-03-01", periods=30, freq=step)
    lines = "time,y", *rows(stamps.strftime(layout))
    with pytest.raises(ValueError, match="--time-format"):
        read(*lines)
    seconds = (stamps - stamps[0]).total_seconds()
    assert_holds(read(*lines, time_format=time_format), t=seconds, y=Y)


def test_a_format_can_say_that_times_are_plain_and_must_fit(read):
    lines = "time,y", *rows(K // 4 + K % 4 * 0.15)
    assert_holds(read(*lines, time_format="number"), t=K // 4 + K % 4 * 0.15, y=Y)
    with pytest.raises(ValueError, match="not all yyyymm"):
        read(*lines, time_format="yyyymm")


def test_uneven_minutes_and_seconds_are_not_taken_for_decimals(read):
    seconds = np.random.default_rng(0).integers(5, 50, 30).cumsum()
    with pytest.raises(ValueError, match=r"--time-format mm\.ss"):
        read("time,y", *rows(f"{second // 60}.{second % 60:02}" for second in seconds))


def test_nanoseconds_keep_their_digits(read, tmp_path):
    ticks = 1_700_000_000_123_456_789 + 1_001 * np.arange(30)
    np.savez(tmp_path / "run.npz", time=ticks, y=Y)
    table = pd.DataFrame({"time": ticks, "y": Y})
    table.to_parquet(tmp_path / "run.parquet")
    assert_holds(read("time,y", *rows(ticks)), t=1_001 * K, y=Y)
    for source in (table, tmp_path / "run.npz", tmp_path / "run.parquet"):
        assert_holds(jid.read(source), t=1_001 * K, y=Y)


def test_milliseconds_after_a_comma(read):
    stamps = pd.date_range("2024-03-09 13:24:48", periods=30, freq="75ms")
    times = stamps.strftime("%T,%f").str[:-3]
    assert_holds(read(*rows(times)), t=0.075 * K, x1=Y)
    assert_holds(read(*rows(times, "{} {}")), t=0.075 * K, x1=Y)
    assert_holds(read("time,ms,y", *rows(times)), t=0.075 * K, y=Y)
    assert_holds(read("time,ms", *rows(pd.to_timedelta(K, "s"))), t=K, ms=Y)


def test_encodings(read):
    lines = [f"{k};{k % 7},5" for k in range(900)]
    for name in ("Dämpfung", "Débit", "Tensión", "Ångström"):
        for kind in ("cp1252", "utf-8", "utf-16"):
            assert read(f"t;{name}", *lines, saved_as=kind).variable_names == (name,)
    assert read("t;Δp;Ω", *(f"{line};−1" for line in lines[:40])).variable_names == ("Δp", "Ω")
    for name, kind in (("Уровень", "cp1251"), ("温度", "shift_jis")):
        assert read(f"t;{name}", *lines, saved_as=kind, encoding=kind).variable_names == (name,)
    with pytest.raises(ValueError, match="no encoding 'latin-99'"):
        read("t", encoding="latin-99")


LABVIEW = [
    *("LabVIEW Measurement\t", "Writer_Version\t2", "Reader_Version\t2", "Date\t2031/01/05"),
    *("***End_of_Header***\t", "", "Channels\t1\t", "Samples\t30\t", "Date\t2031/01/05\t"),
    *("Time\t08:00:01.25\t", "X0\t0.0E+0\t", "Delta_X\t0.500000\t", "***End_of_Header***\t\t"),
    "X_Value\ty\tComment",
]
TABLE = rows(K / 2)
PANEL = [
    "Record Length,30,Points",
    "Sample Interval,0.5,s",
    "Trigger Point,0,Samples",
    *[",,"] * 27,
]
AROUND = {
    "units in words": ["Time,y", "seconds,Celsius", *TABLE],
    "three rows of header": [
        "TOA5,site,CR6",
        "TIMESTAMP,RECORD,y",
        "TS,RN,ppm",
        ",,Smp",
        *(f"{k / 2},{k + 70},{y}" for k, y in zip(K, Y, strict=True)),
    ],
    "numeric settings": ["Gain,2", "Range,10", "Offset,0", "Filter,50", "time,y", *TABLE],
    "settings left of the table": [
        "Plate,1",
        "Cycles,30",
        "Shaking,5",
        ",t,y",
        *rows(K / 2, ",{},{}"),
    ],
    "a table of settings": ["gain,offset", "1,0", "2,0", "4,1", "", "time,y", *TABLE],
    "totals": ["time,y", *TABLE, "", "Total,700", "Mean,23.3", "n,30"],
    "sums after a blank line": ["time,y", *TABLE, "", f"217.5,{Y.sum():.1f}", "7.25,24.4"],
    "sums right below": ["time,y", *TABLE, f"217.5,{Y.sum():.3f}"],
    "a sum with no time": ["time,y", *TABLE, f",{Y.sum():.3f}"],
    "a mean with no time": ["time,y", *TABLE, f",{Y.mean():.3f}"],
    "a last reading after a blank line": ["time,y", *TABLE[:-1], "", TABLE[-1]],
    "a total by a label": ["site,time,y", *rows(K / 2, "pond,{},{}"), "Total,,700"],
    "one variable in long format": ["time,variable,value", *rows(K / 2, "{},y,{}")],
    "a counter and a clock": [
        "No.,time,clock,y",
        *(f"{k + 1},{k / 2},{500 * k},{y}" for k, y in zip(K, Y, strict=True)),
    ],
    "LabVIEW with a step": [*LABVIEW, *rows(K, "\t{1}")],
    "LabVIEW with times": [*LABVIEW, *rows(K / 2, "{}\t{}")],
    "LabVIEW with commas": [line.replace(".", ",") for line in (*LABVIEW, *rows(K, "\t{1:.6f}"))],
    "a step under its name": [
        "X,y,Start,Increment,",
        "Sequence,Volt,-7e0,5e-1",
        *rows(range(30), "{},{},"),
    ],
    "a rate above the table": ["Sample rate,2 Hz", "y", *map(str, Y)],
    "a cut number": ["time,y", *rows(K / 2, "{},{:.4f}"), "15.0,6.646"],
    "a cut row": ["time,y", *TABLE, "15"],
}


@pytest.mark.parametrize("name", AROUND)
def test_what_stands_around_the_data(name, read):
    assert_holds(read(*AROUND[name], end=""), t=K / 2, y=Y)


@pytest.mark.parametrize(
    ("setting", "step"),
    [
        *(
            (f"Sample rate{x}", 5e-4)
            for x in (" (kHz),2", "_kHz,2", ",2,kHz", ",2 kS/s", ',"2,000"')
        ),
        *((f"Sample Interval{x}", 5e-4) for x in (" [ms],0.5", ",0.5,ms", ",500 µs", ": 500us")),
        ("Sample rate,2 MHz", 5e-7),
        ("Sample rate,2 mHz", 500),
        ("Sample rate,6 /min", 10),
        ("Sample rate,5 min", 300),
        ("Sample rate,2,Gain,5", 0.5),
        ("Sample rate,2\nRange,5,V", 0.5),
        *((f"Sample rate,{x}", None) for x in ("2,rpm", "2k", "2,4", "1 min 30 s")),
        ("Time step limit,2 s", None),
        ("FS,10", None),
    ],
)
def test_a_step_has_its_unit_or_is_asked_for(setting, step, read):
    lines = setting, "A,V", *rows(-Y)
    if step is None:
        with pytest.raises(ValueError, match="--dt"):
            read(*lines)
    assert_holds(read(*lines, dt=None if step else 3), t=(step or 3) * K, A=-Y, V=Y)


def test_whole_readings_do_not_show_what_a_comma_in_a_rate_means(read):
    lines = "Sample rate;2,000", "a;b", *(f"{k % 7};{k % 5}" for k in range(30))
    with pytest.raises(ValueError, match="--dt"):
        read(*lines)
    assert_holds(read(*lines, decimal=","), t=K / 2, a=K % 7, b=K % 5)


@pytest.mark.parametrize(("name", "value"), [("Fs", np.uint16(2)), ("Tinterval", 0.5)])
def test_a_step_beside_arrays(name, value, tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"y": Y, name: value})
    np.testing.assert_array_equal(jid.read(tmp_path / "a.mat").axes["t"], K / 2)
    scipy.io.savemat(tmp_path / "a.mat", {"y": Y, name: value, "time": K})
    np.testing.assert_array_equal(jid.read(tmp_path / "a.mat").axes["t"], K)


def segment(start, steps, timed):
    head = ["", "Channels\t2", f"X0\t{start}\t{start}", "Delta_X\t{}\t{}".format(*steps)]
    times = start + steps[0] * K if timed else [""] * 30
    names = ["***End_of_Header***", "X_Value\ta\tb\tComment"]
    return [*head, *names, *rows(times, "{0}\t{1}\t-{1}")]


@pytest.mark.parametrize("timed", [False, True])
def test_labview_segments_and_channels_have_their_own_clocks(timed, read):
    def file(starts, steps):
        return read(*LABVIEW[:5], *(line for x in starts for line in segment(x, steps, timed)))

    assert_holds(file([0, 40], [1, 1]), t=np.r_[K, 40 + K], a=np.r_[Y, Y], b=-np.r_[Y, Y])
    for run in file([0, 0], [1, 1]):
        assert_holds(run, t=K, a=Y, b=-Y)
    for run in (file([0], [0.1, 0.3]), *file([0, 0], [0.1, 0.3])):
        for name, step, values in (("a", 0.1, Y), ("b", 0.3, -Y)):
            known = ~np.isnan(run.variables[name])
            np.testing.assert_allclose(run.axes["t"][known], step * K)
            np.testing.assert_allclose(run.variables[name][known], values)


def test_the_names_of_a_date_above_their_units(read):
    stamps = pd.date_range("2023-12-31 23:50", periods=30, freq="30s").strftime("%Y %m %d %H %M %S")
    lines = "#YY  MM DD hh mm ss y", "#yr  mo dy hr mn s m/s", *rows(stamps, "{} {}")
    assert_holds(read(*lines), t=30 * K, y=Y)


def test_subjects_of_one_row_each():
    uneven = pd.DataFrame({"ID": K + 1, "time": K**2, "y": Y})
    even = uneven.assign(time=K)
    for table in (uneven, uneven.assign(time=K // 3), even.rename(columns={"ID": "animal"})):
        assert [run.columns["y"].item() for run in read_series(table)] == list(Y)
    stamped = uneven.assign(time=pd.to_datetime(K**2, unit="s"))
    for table in (even, stamped, uneven.rename(columns={"ID": "animals"})):
        assert len(read_series(table)) == 1
    assert len(read_series(uneven.assign(run=K // 15))) == 2


def test_a_frame_with_marks_for_missing_values():
    table = pd.DataFrame({"t": K, "y": [".", *map(str, Y[1:])], "note": "calm"})
    assert_holds(jid.read(table), t=K, y=np.r_[np.nan, Y[1:]])
    assert table.y[0] == "."
    with pytest.raises(ValueError, match="Row 0, column 'y': 'BLQ' is not a number"):
        jid.read(table.replace(".", "BLQ"))


def test_a_column_of_text_groups_the_runs(tmp_path):
    sexes, t = {"M": 0.5, "F": 0.2}, K / 4
    parts = [
        pd.DataFrame(
            {"ID": k, "t": t, "sex": sex, "x": np.exp(-sexes[sex] * t) + 1e-4 * np.sin(K**2)}
        )
        for k, sex in enumerate("MFM")
    ]
    paths = [tmp_path / f"{k}.csv" for k in range(3)]
    for part, path in zip(parts, paths, strict=True):
        part.to_csv(path, index=False)
    for data in (pd.concat(parts), paths):
        fit = jid.estimate(jid.Mechanism("dt(x) = -k*x"), data, per_run={"k": "SEX"})
        assert [fit.values["k[0]"], fit.values["k[1]"]] == pytest.approx([0.2, 0.5], rel=1e-2)


def test_settings_beside_the_data(read):
    assert_holds(read(*map(",".join, zip(PANEL, TABLE, strict=True))), t=K / 2, x1=Y)
    right = map(",,".join, zip(["t,y", *TABLE], [*PANEL, ""], strict=True))
    assert_holds(read("Gain,2", *right), t=K / 2, y=Y)


@given(st.integers(0, 99))
def test_a_whole_last_line_needs_no_line_end(seed):
    values = np.random.default_rng(seed).normal(size=12).round(2)
    text = pd.DataFrame({"t": K[:12], "y": values}).to_csv(index=False).strip()
    np.testing.assert_array_equal(text_table(text.encode(), None)["y"], values)


def test_a_temperature_called_t_is_no_second_clock():
    table = pd.DataFrame({"time": K, "y": Y, "t (°c)": 2 * Y, "u": K // 9})
    assert_holds(jid.read(table), t=K, y=Y, t_2=2 * Y, u=K // 9)


def test_a_variable_called_total_is_no_summary(read):
    data = read("variable,time,value", *rows(K, "y,{},{}"), *rows(K, "total,{},-{}"))
    assert_holds(data, t=K, y=Y, total=-Y)


def test_suspended_solids_are_no_seconds():
    days, solids = pd.date_range("2024", periods=30).repeat(2), np.arange(60.0) * 7 % 11
    table = pd.DataFrame({"date": days, "run": [1, 2] * 30, "SS": solids})
    assert_holds(jid.read(table)[1], t=86_400 * K, SS=solids[1::2])
    assert_holds(jid.read(table[::2].drop(columns="run")), t=86_400 * K, SS=solids[::2])


def test_a_repeated_time():
    again = np.r_[:10, 9:30]
    slight = pd.DataFrame({"t": K[again], "y": Y[again] + 0.01 * (np.arange(31) == 9)})
    assert_holds(jid.read(slight), t=K, y=Y)
    with pytest.raises(ValueError, match=r"Many times.*--dt"):
        jid.read(pd.DataFrame({"t": K // 2, "y": Y}))
    first = pd.DataFrame({"t": np.r_[0, K], "y": np.r_[Y[0], Y], "u": np.r_[0, 3 + 0 * K]})
    assert_holds(jid.read(first), t=first.t, y=first.y, u=first.u)


def test_series_are_tables_as_they_are():
    text = "ID,TIME,AMT,DV\n1,12,0,4.5\n1,0,9,\n1,0,0,0.1\n1,6,0,7\n1,6,0,7.5\n2,3,0,1\n"
    single = pd.DataFrame({"time": [5], "Dv": [2]})
    first, second, third = read_series([pd.read_csv(io.StringIO(text)), single], ["dv"])
    np.testing.assert_array_equal(first.times, [0, 0, 6, 6, 12])
    np.testing.assert_array_equal(first.columns["dv"], [np.nan, 0.1, 7, 7.5, 4.5])
    assert (second.label, second.times.tolist(), third.columns["dv"].tolist()) == ("2", [3], [2])
    twice = pd.DataFrame({"time": [0, 1, 2] * 2, "y": K[:6]})
    np.testing.assert_array_equal(read_series(twice)[0].columns["y"], [0, 3, 1, 4, 2, 5])
    long = read_series(twice.assign(z=-K[:6]).melt("time"))[0]
    np.testing.assert_array_equal(long.columns["z"], [0, -3, -1, -4, -2, -5])
    with pytest.raises(ValueError, match="--run"):
        read_series(twice.assign(dose=K[:6] // 3))


def test_a_workspace_holds_other_things_too(tmp_path):
    others = {"H": np.exp(1j * K[:7]), "image": np.ones((90, 80, 3)), "spectrum": np.ones(500)}
    scipy.io.savemat(tmp_path / "a.mat", {"tout": K, "clock": K, "y": Y} | others)
    assert_holds(jid.read(tmp_path / "a.mat"), t=K, y=Y)
    u = np.outer(K[:9], Y)
    fields = {"x": K[:9], "t": K, "u": u + 2e-6j * u, "psi": u + 2j * u}
    scipy.io.savemat(tmp_path / "b.mat", fields | others)
    assert_holds(jid.read(tmp_path / "b.mat"), x=K[:9], t=K, u=u, psi_re=u, psi_im=2 * u)


def test_an_array_of_structures_in_version_7_3(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, arrays in {"t": [K] * 11, "y": [Y + k for k in range(11)]}.items():
            stored = [
                file.create_dataset(f"#refs#/{name}{k}", data=a) for k, a in enumerate(arrays)
            ]
            file[f"trials/{name}"] = np.array([[each.ref] for each in stored], h5py.ref_dtype)
        file["trials/again"] = file["trials"]
    for k, run in enumerate(jid.read(tmp_path / "a.h5")):
        assert_holds(run, t=K, y=Y + k)
    assert k == 10


@pytest.mark.parametrize("suffix", ["h5", "nc"])
def test_packed_and_invalid_values(suffix, tmp_path):
    packed = np.r_[-999, 9_000, 100 * K[2:]].astype("i2")
    packing = {"scale_factor": 0.5, "add_offset": 10.0, "valid_range": np.int16([-1_000, 2_900])}
    unwritten = np.r_[K[:29], 9.969209968386869e36].astype("f4")
    variables = {
        "a": ("t", packed, packing | {"missing_value": np.int16(-999)}),
        "b": ("t", unwritten),
    }
    path = tmp_path / f"run.{suffix}"
    xr.Dataset(variables, {"t": K}).to_netcdf(path, engine="h5netcdf")
    found = jid.read(path).variables
    np.testing.assert_array_equal(found["a"], np.r_[np.nan, np.nan, 10 + 50 * K[2:]])
    np.testing.assert_array_equal(found["b"], np.r_[K[:29], np.nan])


@pytest.mark.parametrize(("unit", "seconds"), [("days", 86_400), ("hours", 3_600), ("months", 1)])
def test_any_calendar_with_bounds(unit, seconds, tmp_path):
    time = {"units": f"{unit} since 0001-01-01", "calendar": "360_day", "bounds": "edges"}
    variables = {"edges": (("time", "two"), np.c_[K, K + 1]), "y": ("time", Y)}
    xr.Dataset(variables, {"time": ("time", K, time)}).to_netcdf(tmp_path / "run.nc")
    assert_holds(jid.read(tmp_path / "run.nc"), t=seconds * K, y=Y)


def test_arrow_types_and_lists(tmp_path):
    table = pd.DataFrame({"time": pd.date_range("2024", periods=30, freq="s"), "y": Y, "on": K > 9})
    table = table.convert_dtypes(dtype_backend="pyarrow").assign(tags=[["a"]] * 30)
    table.to_parquet(tmp_path / "run.parquet")
    for source in (table, tmp_path / "run.parquet"):
        assert_holds(jid.read(source), t=K, y=Y, on=K > 9)
    pd.DataFrame({"y": Y}).rename_axis("t").to_parquet(tmp_path / "indexed.parquet")
    assert_holds(jid.read(tmp_path / "indexed.parquet"), t=K, y=Y)


def test_messages_are_short(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="and 288 more with --time") as refusal:
        jid.read(pd.DataFrame(np.ones((9, 300))).add_prefix("well "))
    assert len(str(refusal.value)) < 300
    np.save(tmp_path / "a.npy", K)
    monkeypatch.setattr(np, "load", lambda *_, **__: np.empty(2**58))
    result = CliRunner().invoke(app, ["identify", str(tmp_path / "a.npy")])
    assert result.exit_code == 1 and result.output.endswith("in memory. Save a part of it.\n")


@pytest.mark.parametrize("cut", [10, 20])
def test_a_second_header_joins_its_rows_or_is_refused(read, cut):
    first, second = rows(K)[:cut], rows(K)[cut:]
    assert_holds(read("time,y", *first, "Time, Y", *second), t=K, y=Y)
    for header in ("time,z", "y,time", "time (min),y"):
        with pytest.raises(ValueError, match=f"Line {cut + 2} starts another table"):
            read("time,y", *first, header, *second)


def test_a_second_header_far_down_is_refused_too(read):
    long = [f"{k},{k % 7}.5" for k in range(1_000)]
    with pytest.raises(ValueError, match="Line 1002 starts another table"):
        read("time,y", *long, "y,time", *long)


@pytest.mark.parametrize(("layout", "advice"), [("%H%M", "hhmm"), ("%H.%M", "hh.mm")])
def test_a_clock_in_digits_beside_one_date_a_day(read, layout, advice):
    hours = 24 * K + 9 + 5 * K % 7
    stamps = pd.Timestamp("2024-03-13") + pd.to_timedelta(hours, "h")
    lines, seconds = rows(stamps.strftime(f"%Y-%m-%d,{layout}")), 3_600 * (hours - 9)
    with pytest.raises(ValueError, match=f"--time time --time-format {advice}"):
        read("date,time,y", *lines)
    assert_holds(read("date,time,y", *lines, time="time", time_format=advice), t=seconds, y=Y)
    assert read("date,time,y", *lines, time="date").variable_names == ("time", "y")
    assert_holds(read("date,time,y", *rows(stamps.strftime("%Y-%m-%d,%Hh%M"))), t=seconds, y=Y)


@pytest.mark.parametrize("day", ["2024-03-31", "2024-10-27"])
@pytest.mark.parametrize(
    ("header", "layout"),
    [("datetime,tz", " %H:%M,%Z"), ("date,time,utc_offset", ",%H:%M,%z")],
)
def test_a_zone_in_a_column_of_its_own(read, day, header, layout):
    stamps = pd.date_range(day, periods=len(K), freq="30min", tz="Europe/Berlin")
    lines = rows(stamps.strftime(f"%Y-%m-%d{layout}"))
    assert_holds(read(f"{header},y", *lines), t=1_800 * K, y=Y)


@pytest.mark.parametrize(
    ("start", "step", "layout", "stated"),
    [
        ("2023-12-31 22:00", 1_020, "%b %d %H:%M", None),
        ("2024-03-13 06:00", 90_000, "%a %H:%M", "%a %H:%M"),
        ("1999-12-20", 86_400, "%y%m%d", "yymmdd"),
    ],
)
def test_times_that_pass_the_end_of_a_year_a_week_or_a_century(read, start, step, layout, stated):
    stamps = pd.date_range(start, periods=len(K), freq=f"{step}s").strftime(layout)
    assert_holds(read("time,y", *rows(stamps), time_format=stated), t=step * K, y=Y)


def test_a_date_that_is_written_only_where_it_changes(read):
    stamps = pd.date_range("2024-03-13 23:00", periods=len(K), freq="10min")
    cells = [x.strftime("%F,%H:%M" if k in (0, 6) else ",%H:%M") for k, x in enumerate(stamps)]
    assert_holds(read("date,time,y", *rows(cells)), t=600 * K, y=Y)


def test_a_quoted_hash_names_a_counter_and_starts_no_comment(read):
    stamps = pd.date_range("2024-03-13", periods=len(K), freq="10min")
    cells = [f"{k},{x:%m/%d/%y %I:%M:%S %p}" for k, x in enumerate(stamps, 1)]
    assert_holds(read('"#","Date Time, GMT-05:00","y (S/N: 1)"', *rows(cells)), t=600 * K, y=Y)


def test_frames_with_periods_dates_and_categories():
    days = pd.period_range("2024-02-20", periods=len(K), freq="D")
    for index in (days, days.to_timestamp().date):
        assert_holds(jid.read(pd.DataFrame({"y": Y}, index)), t=86_400 * K, y=Y)
    assert_holds(jid.read(pd.DataFrame({"time": pd.Categorical(K), "y": Y})), t=K, y=Y)


def test_the_command_spells_out_times_that_are_far_from_zero(tmp_path):
    (tmp_path / "log.csv").write_text("\n".join(["time,y", *rows(1_700_000_000 + K)]))
    found = CliRunner().invoke(app, ["identify", str(tmp_path / "log.csv"), "-e", "dt(y) ~ 1 + y"])
    assert "t from 1700000000 to 1700000029" in found.stdout
