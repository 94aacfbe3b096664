"""One value, written another way in another file, gives the same input or names the cause."""

import bz2
import gzip
import lzma
import zipfile
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import feather

from dmharness.data.files import fingerprint
from dmharness.errors import DataError


def written(layout, values=(2, 35.5, 60, 98)):
    return [layout.format(value) for value in values] * 5


@pytest.mark.parametrize(
    ("trained", "cells", "called"),
    [
        ("{} kg", "{} KG", "x"),
        ("{} kg", "{}", "x"),
        ("{}", "{} kg", "weight (kg)"),
        ("{}%", "{} %", "x"),
        ("{}%", "{}", "x"),
        ("{}", "{}%", "x"),
        ("${}", "{} USD", "x"),
        ("EUR {}", "{}€", "x"),
        ("{}", "${}", "x"),
    ],
)
def test_a_number_keeps_its_value(elsewhere, trained, cells, called):
    assert elsewhere(written(trained), written(cells, [35.5, 60])[:2], called) == [35.5, 60]


@pytest.mark.parametrize(
    ("trained", "cells", "called", "message"),
    [
        (written("{}%"), ["0.355", "0.6"], "x", "has no unit.*'%'"),
        ([0.02, 0.355, 0.6, 0.98], ["35.5%", "0.5%"], "x", "is in '%'.* bare numbers"),
        ([2000, 35_500, 98_000], ["35.5 k", "60k"], "x", "is in 'k'"),
        (written("{} k"), ["35500", "60000"], "x", "has no unit.*'k'"),
        ([6, 24, 36, 120], ["10 years"], "x", "is in 'year'"),
        (written("{} kg"), ["60 lbs"], "x", "not in the unit of the training data, 'kg'"),
        (written("${}"), ["€60"], "x", r"not in the unit of the training data, '\$'"),
        (written("{}"), ["€60"], "amount_usd", "is in '€'"),
        (written("{} mW"), ["60 MW"], "x", "not in the unit of the training data, 'mW'"),
        (written("{}"), ["$60000"], "income ($000)", r"is in '\$'"),
        (written("{}"), ["¥9000"], "x", "is in '¥'"),
    ],
)
def test_a_number_on_another_scale_is_refused(elsewhere, trained, cells, called, message):
    with pytest.raises(DataError, match=message):
        elsewhere(trained, cells, called)


def test_a_multiple_beside_full_numbers_is_refused(column):
    with pytest.raises(DataError, match="'900' is not a number like the others"):
        column(["1.5k", "2k", "35k", "900"])


def test_a_row_of_units_gives_its_columns_their_units(read, new_rows):
    data, _ = read("a,b,y\nkg,cm,\n70,170,0\n80,180,1\n")
    assert new_rows(data, "a,b\n[kg],[cm]\n75,175\n").values.tolist() == [[75, 175]]
    assert new_rows(data, "a,b\n75 kg,175\n").values.tolist() == [[75, 175]]
    with pytest.raises(DataError, match="not in the unit of the training data, 'kg'"):
        new_rows(data, "a,b\nlb,cm\n75,175\n")


def test_a_workbooks_percentages_are_those_that_it_shows(read, inputs, new_rows, tmp_path):
    points = np.random.default_rng(0).uniform(0, 99, 40).round(1)
    book, path = openpyxl.Workbook(), tmp_path / "rates.xlsx"
    book.active.append(["rate", "quoted", "y"])
    for index, value in enumerate(points):
        book.active.append([value / 100, -value, index % 2])
        book.active.cell(index + 2, 1).number_format = "0.0%"
        book.active.cell(index + 2, 2).number_format = '0.0"%"'
    book.save(path)
    assert inputs(path).values.tolist() == np.c_[points, -points].tolist()
    stored = pd.read_excel(path, engine="openpyxl")
    for trained, scale in ((stored, 100), (stored.assign(rate=points), 1)):
        assert new_rows(read(trained)[0], path).rate.tolist() == pytest.approx(points / scale)
    assert new_rows(read(path)[0], stored).rate.tolist() == points.tolist()
    with pytest.raises(DataError, match=r"is in '%'"):
        new_rows(read(stored.assign(rate=points / 12))[0], in_workbook(points / 1200, "0.0%", path))


def in_workbook(values, number_format, path):
    book = openpyxl.Workbook()
    book.active.append(["rate", "quoted"])
    for index, value in enumerate(values):
        book.active.append([value, -1])
        book.active.cell(index + 2, 1).number_format = number_format
    book.save(path)
    return path


def test_a_workbooks_currency_is_the_one_that_it_shows(read, new_rows, tmp_path):
    data, _ = read("rate,y\n$5,0\n$9,1\n")
    dollars = in_workbook([6, 7], "[$$-409]#,##0", tmp_path / "dollars.xlsx")
    assert new_rows(data, dollars).rate.tolist() == [6, 7]
    with pytest.raises(DataError, match="not in the unit of the training data"):
        new_rows(data, in_workbook([6, 7], "#,##0 [$€-407]", tmp_path / "euros.xlsx"))


def days(dates):
    return ((pd.to_datetime(dates) - pd.Timestamp(0)) / pd.Timedelta(days=1)).tolist()


def dates_between(first, last):
    return pd.date_range(f"{first}-01-13", f"{last}-12-27", 150).normalize()


@pytest.mark.parametrize("years", [(1940, 1999), (1985, 2024), (2010, 2045)], ids=str)
@pytest.mark.parametrize("layout", ["%d/%m/%y", "%m-%d-%y 00:00", "%d-%b-%y", "%b %d, %y"])
def test_two_digit_years_get_the_century_of_the_training_data(elsewhere, column, years, layout):
    dates = dates_between(*years)
    assert elsewhere(dates, dates.strftime(layout)) == days(dates)
    assert column(dates.strftime(layout))[0].tolist() == days(dates)


def test_two_digit_years_that_read_in_two_ways_are_refused(elsewhere, column):
    lives = dates_between(1925, 2022)
    short = lives.strftime("%d/%m/%y")
    for attempt in (lambda: column(short), lambda: elsewhere(lives, short)):
        with pytest.raises(DataError, match=r"two-digit year.*`first_year: "):
            attempt()
    assert elsewhere(lives, short, first_year=1925) == days(lives)
    with pytest.raises(DataError, match="two-digit year"):
        column(dates_between(2019, 2024).strftime("%y/%m/%d"))
    with pytest.raises(DataError, match="two-digit year"):
        elsewhere(dates_between(2015, 2023), ["21-03-15", "21-03-16"])
    early = dates_between(1915, 1945)
    with pytest.raises(DataError, match="about a century from the training data"):
        elsewhere(early.strftime("%d/%m/%y"), early.strftime("%Y-%m-%d"))


ZONES = {
    **dict.fromkeys(["", "Z", " UTC", " GMT", "+00:00", " utc", " -0000"], 0),
    **dict.fromkeys(["+01:00", " +0100", "+01", " GMT+1", " UTC+1", " UTC+01:00", " CET"], 1),
    **dict.fromkeys([" (UTC+01:00)", " GMT+0100 (Central European Time)", " +0100 CET"], 1),
    **{" UTC-5": -5, " EST": -5, " PDT": -7, " GMT\u221203:30": -3.5, " UTC+5:30": 5.5},
    **{" Asia/Tokyo": 9, "+09:00[Asia/Tokyo]": 9},
}


@pytest.mark.parametrize("layout", ["%Y-%m-%dT%H:%M:%S", "%d/%m/%Y %I:%M %p "])
def test_every_spelling_of_a_time_zone(elsewhere, layout):
    moment = datetime(2024, 1, 31, 22, 30)
    cells = [(moment + timedelta(hours=ahead)).strftime(layout) + z for z, ahead in ZONES.items()]
    found = elsewhere(dates_between(2023, 2024), cells)
    assert dict(zip(ZONES, found, strict=True)) == dict.fromkeys(ZONES, days([moment])[0])


def test_times_that_lost_their_zone_are_refused(elsewhere):
    local = (dates_between(2023, 2024) + pd.Timedelta(hours=9)).tz_localize("Asia/Tokyo")
    for trained in (local, local.astype(str)):
        assert elsewhere(trained, ["2024-01-02 00:00Z"]) == days(["2024-01-02"])
        with pytest.raises(DataError, match="has no time zone"):
            elsewhere(trained, ["2024-01-02 09:00"])


def test_a_place_has_its_summer_time_and_an_ambiguous_zone_is_refused(column):
    moments = [datetime(2024, month, 5, 12, tzinfo=ZoneInfo("Europe/Berlin")) for month in (1, 7)]
    found, _ = column([f"{moment:%Y-%m-%d %H:%M} Europe/Berlin" for moment in moments])
    assert found.tolist() == days([m.astimezone(UTC).replace(tzinfo=None) for m in moments])
    for zone in ("IST", "CST", "GMT+9.5", "Mars/Olympus"):
        with pytest.raises(DataError, match="time zone that is unknown or ambiguous"):
            column([f"2024-01-{day} 12:00 {zone}" for day in range(1, 30)])


def test_spreadsheet_serials_are_dates(elsewhere, column):
    dates = pd.date_range("2024-01-01", periods=60)
    serials = np.arange(45_292, 45_352)
    assert elsewhere(dates, serials) == days(dates)
    assert elsewhere(dates, dates.strftime("%Y%m%d")) == days(dates)
    assert column(serials, kinds={"x": "date"})[0].tolist() == days(dates)
    assert elsewhere(serials, dates) == serials.tolist()
    assert column(serials)[0].tolist() == serials.tolist()
    for trained, cells in ((dates, [1_704_067_200]), (serials * 100, dates)):
        with pytest.raises(DataError, match=r"is not a \w+ in a form such as"):
            elsewhere(trained, cells)


@pytest.mark.parametrize(
    "values",
    [
        ["AA", "Aa", "aa"],
        ["AA"] * 20 + ["Aa"],
        ["AABB", "AaBb", "aabb", "AAbb"],
        ["A/A", "A/a", "a/a"],
        ["b", "B", "c", "C"],
        ["Co", "CO", "Ni"],
        ["mW", "MW", "kW"],
        ["xK3q", "Xk3Q", "z"],
        ["01", "001", "1", "02"],
        ["0", "1", "N"],
        ["1.1", "1.10", "v2"],
    ],
    ids=str,
)
def test_different_values_stay_apart(column, elsewhere, values):
    assert column(values * 20)[0].tolist() == values * 20
    assert elsewhere(values * 20, values) == values


@pytest.mark.parametrize(
    ("values", "count"),
    [
        (["Oslo", "OSLO", "oslo.", "Bern"], 2),
        (["US", "us", "DE", "de"], 2),
        (["M", "m", "F", "f"], 2),
        (["McLean", "MCLEAN", "mclean", "Reston"], 2),
        (["A"] * 9 + ["a", "B"], 2),
    ],
    ids=str,
)
def test_plain_spellings_merge_unless_the_user_declared_them(column, inputs, values, count):
    assert column(values * 5)[0].nunique() == count
    assert column(values * 5, kinds={"x": "categorical"})[0].tolist() == values * 5
    frame = pd.DataFrame({"x": pd.Categorical(values * 6), "y": np.arange(6 * len(values)) % 5})
    assert inputs(frame).x.tolist() == values * 6


def test_words_merge_beside_codes_that_do_not(column, elsewhere):
    values = ["Oslo", "oslo", "Oslo", "Co", "CO"] * 8
    assert set(column(values)[0]) == {"Oslo", "Co", "CO"}
    assert elsewhere(values, ["OSLO", "co", "CO"]) == ["Oslo", "co", "CO"]


def test_truth_values_and_declared_numbers_in_another_type(elsewhere, read, new_rows):
    assert elsewhere([0, 1, 1] * 9, ["True", "false"]) == [1, 0]
    data, _ = read("k,y\n0.50,0\n1.25,1\n2.50,1\n", kinds={"k": "categorical"})
    assert new_rows(data, pd.DataFrame({"k": [2.5, 0.5]})).k.tolist() == ["2.50", "0.50"]
    data, _ = read("k,y\nyes,0\nno,1\n")
    assert new_rows(data, pd.DataFrame({"k": [1.0, 0.0]})).k.tolist() == ["yes", "no"]


def test_a_long_run_of_one_letter_is_a_word_like_any_other(column):
    scream = "a" * 200 + "h"
    assert set(column(["Co", "CO", scream, scream, scream.upper()] * 8)[0]) == {"Co", "CO", scream}


def test_classes_that_differ_in_case_stay_apart(read):
    frame = pd.DataFrame({"a": np.linspace(0, 1, 60), "y": ["AA", "Aa", "aa"] * 20})
    assert read(frame)[0].classes == ("AA", "Aa", "aa")
    assert read(frame[frame.y != "aa"], positive="AA")[0].classes == ("Aa", "AA")


@pytest.mark.parametrize(
    ("called", "layout", "is_a_code"),
    [
        ("x", "{:05d}", True),
        ("x", "0{}", True),
        ("Zip Code", "{}", True),
        ("postcode", "{}.0", True),
        ("storeID", "{}", True),
        ("x", "{}", False),
        ("amount", "{:08d}", False),
        ("lines_of_code", "{}", False),
        ("week_number", "{}", False),
        ("CD4", "{}", False),
        ("id_05", "-{}", False),
    ],
)
def test_codes_are_not_quantities(column, called, layout, is_a_code):
    cells = [layout.format(code) for code in np.arange(501, 99_000, 3301).tolist() * 60]
    assert (column(cells, called=called)[0].dtype == "category") == is_a_code


def test_a_code_that_lost_its_zeros_is_the_same_code(elsewhere):
    assert elsewhere(["00501", "10001", "02134"] * 5, [501, 2134]) == ["00501", "02134"]


def test_free_text_is_called_so(column):
    summary = column([f"The parcel came {days} days late, sadly" for days in range(40)])[1]
    assert "left out, free text" in summary
    assert "identifier" not in summary


def test_timestamps_in_an_array_keep_their_seconds(inputs, read, new_rows):
    array = np.c_[1.7e9 + np.arange(40), np.arange(40) % 3]
    labelled = (array, np.arange(40) % 2)
    assert (inputs(labelled) == array).all()
    assert (new_rows(read(labelled)[0], array) == array).all()


def zipped(content, *names):
    def write(path):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name in names:
                archive.writestr(name, content)

    return write


def test_compressed_files_and_other_libraries_tables(read, new_rows, loans, saved, tmp_path):
    clean, _ = read(loans)
    text = ("Loans\n" + loans.to_csv(sep=";", index=False)).encode()
    zipped(text, "loans.csv", "__MACOSX/._loans.csv")(tmp_path / "a.zip")
    feather.write_feather(loans, tmp_path / "a.feather")
    polars = pl.from_pandas(loans).with_columns(pl.col("city").cast(pl.Categorical))
    sources = [
        saved(gzip.compress(text), "a.csv.GZ"),
        saved(bz2.compress(text), "a.csv.bz2"),
        saved(lzma.compress(text), "a.xz"),
        saved(pa.compress(text, "zstd", asbytes=True), "a.csv.zst"),
        *(tmp_path / name for name in ("a.zip", "a.feather")),
        *(pa.table(loans), pa.RecordBatch.from_pandas(loans), polars),
    ]
    for source in sources:
        assert fingerprint(read(source)[0]) == fingerprint(clean)
        pd.testing.assert_frame_equal(new_rows(clean, source), new_rows(clean, loans))
    for labels in (polars["y"], pa.array(loans.y), pa.chunked_array([loans.y.tolist()])):
        assert fingerprint(read((polars.drop("y"), labels), label=None)[0]) == fingerprint(clean)


def test_an_archive_must_hold_one_table_within_the_limit(read, saved, tmp_path, monkeypatch):
    zipped(b"a,y\n", "train.csv", "test.csv")(tmp_path / "both.zip")
    with pytest.raises(DataError, match=r"holds 'train.csv', 'test.csv'. Unpack it"):
        read(tmp_path / "both.zip")
    monkeypatch.setattr("dmharness.data.own.sources.MAX_BYTES", 10_000)
    with pytest.raises(DataError, match="bytes unpacked; the limit is 10,000"):
        read(saved(gzip.compress(bytes(20_000)), "a.csv.gz"))


@pytest.mark.parametrize(
    "keys",
    [
        {"sheet": "Loans"},
        {"separator": ";"},
        {"encoding": "cp1252"},
        {"header": 2},
        {"features": "x"},
        {"image_size": 16},
        {"day_first": False, "drop": "opened"},
        {"first_year": 1930, "drop": "opened"},
        {"test_fraction": 0.3, "test": "age,balance,city,opened,owner,y\n1,1,Oslo,,True,paid\n"},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_a_key_without_effect_is_refused(read, loans, keys):
    with pytest.raises(DataError, match=f"`{next(iter(keys))}` has no effect, because"):
        read(loans, **keys)
