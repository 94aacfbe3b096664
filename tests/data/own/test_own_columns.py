"""What cells and labels are taken to mean."""

import numpy as np
import pandas as pd
import pytest

from dmharness.errors import DataError

NAN = float("nan")


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,5", "2", "1.234,25", "1.000"], [1.5, 2, 1234.25, 1000]),
        (["1.5", "1,234", "12,34,567", "1'000"], [1.5, 1234, 1234567, 1000]),
        (["1\u00a0234,5", "\u22122", "3-", "+4"], [1234.5, -2, -3, 4]),
        (["0.125", "1.250", "1e-3", ".5"], [0.125, 1.25, 0.001, 0.5]),
        (["0,125", "1,250", "1,5E3", "7"], [0.125, 1.25, 1500, 7]),
        (["12%", "7.5 %", "-", "#DIV/0!"], [12, 7.5, NAN, NAN]),
        (["$5", "-$6.50", "$-7", "8"], [5, -6.5, -7, 8]),
        (["$2,578", "$(90.50)", "$ -", "$1"], [2578, -90.5, 0, 1]),
        (["450g", "1200g", "75g", ""], [450, 1200, 75, NAN]),
        (["Jan-1970", "Feb 1970", "03JAN1970", "1970-Jan-04"], [0, 31, 2, 3]),
        (["5,10 €", "6 €", "n/a", ""], [5.1, 6, NAN, NAN]),
        (["1 year", "2 years", "None", "10 years"], [1, 2, NAN, 10]),
        (["1970-01-02", "1970/1/3", "1970-01-01T13:00+01:00", "?"], [1, 2, 0.5, NAN]),
        (["13/01/1970", "02/01/1970", "1/2/1970 12:00", ""], [12, 1, 31.5, NAN]),
        (["01/13/1970", "02/01/1970", "Jan 3, 1970", "1/2/1970 6:00 PM"], [12, 31, 2, 1.75]),
    ],
)
def test_numbers_and_dates_as_people_write_them(column, cells, values):
    np.testing.assert_array_equal(column(cells)[0], values)


@pytest.mark.parametrize(("thousands", "decimal"), [("", "."), ("", ","), (",", "."), (".", ",")])
def test_any_number_survives_any_notation(column, thousands, decimal):
    generator = np.random.default_rng(1)
    values = generator.normal(size=900) * 10.0 ** generator.integers(-2, 9, 900)
    digits = generator.integers(0, 6, 900)
    marks = str.maketrans({",": thousands, ".": decimal})
    cells = [f"{v:,.{d}f}".translate(marks) for v, d in zip(values, digits, strict=True)]
    expected = [float(f"{v:.{d}f}") for v, d in zip(values, digits, strict=True)]
    assert column(cells)[0].tolist() == expected


@pytest.mark.parametrize(
    ("cells", "separator", "keys", "values"),
    [
        (["950", "1.234"], ";", {"decimal": ","}, [950, 1234]),
        (["950", "1.234"], "\t", {"decimal": "."}, [950, 1.234]),
        (["950", "1,234"], ",", {"decimal": "."}, [950, 1234]),
        (["01/01/1970", "02/01/1970"], ",", {"day_first": True}, [0, 1]),
        (["01/01/1970", "02/01/1970"], ",", {"day_first": False}, [0, 31]),
    ],
)
def test_an_ambiguous_cell_needs_its_key(column, cells, separator, keys, values):
    with pytest.raises(DataError, match=rf"line \d, column 'x'.* could .*`{next(iter(keys))}: "):
        column(cells, separator)
    assert column(cells, separator, **keys)[0].tolist() == values


def test_other_columns_settle_an_ambiguous_one(inputs, column):
    text = "a;b;y\n1.234;0,5;0\n950;1,5;1\n"
    assert inputs(text).a.tolist() == [1234, 950]
    assert column(["950", "1.234"], ",")[0].tolist() == [950, 1.234]


def test_a_true_number_among_text_keeps_its_value(inputs):
    frame = pd.DataFrame({"a": [1.234, "2,5", "NA", 7], "y": [0, 1, 0, 1]})
    np.testing.assert_array_equal(inputs(frame, decimal=",").a, [1.234, 2.5, NAN, 7])


@pytest.mark.parametrize("stray", ["l2", "unknown", "1,75", "<5", "12%", "3.4.5", "2024-01-01"])
@pytest.mark.parametrize("distinct", [3, 700])
def test_a_stray_cell_never_makes_categories(column, stray, distinct):
    cells = [f"{i % distinct}.5" for i in range(700)] + [stray]
    with pytest.raises(DataError, match=r"line 702, column 'x'.*`missing: .*`kinds: "):
        column(cells)
    assert column(cells, missing=[stray])[0].isna().tolist() == [False] * 700 + [True]
    assert column(cells, kinds={"X": "categorical"})[0].nunique() == distinct + 1


@pytest.mark.parametrize("ways", [("{}.5", "{},5"), ("{} kg", "{} g")], ids=str)
def test_many_numbers_in_another_notation_are_strays_too(column, ways):
    with pytest.raises(DataError, match="100 cells in all"):
        column([ways[i % 3 == 0].format(i) for i in range(300)])


def test_a_copy_of_a_sensitive_column_is_no_input(read, loans):
    copies = loans.assign(Owner=loans.owner, rents=~loans.owner * 1, debt=-loans.balance)
    data, summary = read(copies, needed=["owner", "balance"], kinds={"rents": "numeric"})
    assert set(copies) - set(data.source.train.features) == {"y", "Owner"}
    assert "a copy of 'owner'" in summary


def test_a_scale_with_an_open_end_is_categorical_and_says_so(column):
    values, summary = column(["0", "1", "2", "3+"] * 10)
    assert list(values.cat.categories) == ["0", "1", "2", "3+"]
    assert "'x' is not read as numbers: 10 of its cells are text, such as '3+'" in summary


@pytest.mark.parametrize(
    ("cells", "keys", "categories"),
    [
        (["EU", "NA", "APAC", ""], {}, ["APAC", "EU", "NA"]),
        (["M", "F", "NA", "?"], {}, ["F", "M"]),
        (["YES", "NO", "NA", "YES"], {}, ["NO", "YES"]),
        (["low", "NA", "None", "?"], {"missing": ["?"]}, ["low", "NA", "None"]),
        (["yes", "Y", "TRUE", "1", "no", "0", "yes", "no"], {}, ["no", "yes"]),
        (["T", "F", "Y", "N"], {}, ["F", "N", "T", "Y"]),
        (["007", "010", "7", "007"], {}, ["007", "010"]),
        (["007", "010", "7", "007"], {"kinds": {"x": "categorical"}}, ["007", "7", "010"]),
        (["4G", "5G", "3G", "4G"], {}, ["3G", "4G", "5G"]),
    ],
)
def test_categories(column, cells, keys, categories):
    assert list(column(cells, **keys)[0].cat.categories) == categories


def test_a_number_can_mark_a_missing_value(column):
    np.testing.assert_array_equal(column([1, -999.0, 2], missing=-999)[0], [1, NAN, 2])


def test_an_identifier_stays_if_a_task_or_kinds_names_it(column):
    cells = [f"clinic {i}" for i in range(40)]
    assert column(cells)[0] is None
    assert column(cells, needed=[" X"])[0].tolist() == cells
    assert column(cells, kinds={"x": "categorical"})[0].tolist() == cells


def test_distinct_measurements_are_no_identifier(column):
    incomes = np.sort(np.random.default_rng(0).choice(100_000, 200, replace=False))
    assert column(incomes)[0].tolist() == incomes.tolist()


def test_frames_of_any_types(read, inputs):
    frame = pd.DataFrame(
        {
            "count": pd.array([1, None, 3, 4], "Int64"),
            "flag": pd.array([True, None, False, True], "boolean"),
            "code": pd.Categorical([10, 2, None, 2]),
            "wait": pd.to_timedelta([1, 2, None, 4], "min"),
            "when": pd.to_datetime([0, 1, None, 3], unit="D", utc=True).tz_convert("Asia/Tokyo"),
            "tags": [["a"], ["b"], None, ["a"]],
            7: np.array([1, 2, 3, 4], np.float16),
            "y": [True, False, True, False],
        },
        index=[9, 9, 1, 0],
    )
    before = frame.copy()
    data, features = read(frame)[0], inputs(frame).sort_index(axis=1)
    assert features.isna().sum().tolist() == [0, 1, 1, 1, 1, 1, 1]
    assert list(features.select_dtypes("category")) == ["code", "flag", "tags"]
    assert features.iloc[3].tolist() == [4, "2", 4, "True", "['a']", 240, 3]
    assert data.classes == ("False", "True")
    pd.testing.assert_frame_equal(frame, before)


def labelled(labels):
    return pd.DataFrame({"a": np.linspace(0, 1, len(labels)), "y": labels}).to_csv(index=False)


@pytest.mark.parametrize(
    ("labels", "keys", "classes"),
    [
        (["Yes", "Yes", "No"], {}, ("No", "Yes")),
        (["good", "good", "bad"], {}, ("good", "bad")),
        (["good", "good", "bad"], {"positive": "GOOD"}, ("bad", "good")),
        (["yes", "no", "no"], {"positive": False}, ("yes", "no")),
        (["1", "1.0", "1", "-1", "-"], {}, ("-1", "1")),
        ([1, 2, 2], {"positive": 1}, ("2", "1")),
        (["10", "09", "11"], {}, ("09", "10", "11")),
        (["36 months", "60 months"], {}, ("36 months", "60 months")),
        (list(range(31)), {}, tuple(map(str, range(31)))),
        ([0.5, 1.5, 2.5], {}, ()),
        ([i * i for i in range(30)], {}, ()),
        ([1, 2, 3], {"regression": True}, ()),
        ([0.5, 1.5, 2.5], {"regression": False}, ("0.5", "1.5", "2.5")),
    ],
)
def test_classes(read, labels, keys, classes):
    data, summary = read(labelled(labels * 5), **keys)
    assert data.classes == classes
    assert data.source.train.labels.dtype == (np.int64 if classes else np.float64)
    assert (f"'{classes[1]}' is positive" in summary) if len(classes) == 2 else "label" in summary


@pytest.mark.parametrize(
    ("labels", "keys", "message"),
    [
        (["yes", "no"], {"positive": "yse"}, "no class 'yse' .* The nearest is 'yes'"),
        (["a", "b", "c"], {"positive": "a"}, "3 classes .* `positive` needs two"),
        ([f"c{i}" for i in range(1001)], {}, "1,001 classes; the limit is 1,000"),
        ([0.5, 1.5, np.inf], {}, "is infinite"),
        (["yes", "no"] * 20 + ["yse"], {}, "line 42.* 'yse' is neither 'no' nor 'yes'"),
        (["ok", "NA"], {}, r"one class only.*`missing: \[\]`"),
        (["yes", "no"], {"regression": True}, "'yes' is not a number"),
        (["yes", "no"], {"drop": ["b"]}, "no column to `drop`, 'b'. The nearest is 'a'"),
        (["yes", "no"], {"kinds": {"b": "date"}}, "no column 'b'"),
        (["yes", "no"], {"label": None}, "needs `label`"),
    ],
)
def test_keys_that_do_not_fit_the_data(read, labels, keys, message):
    with pytest.raises(DataError, match=message):
        read(labelled(labels), **keys)
