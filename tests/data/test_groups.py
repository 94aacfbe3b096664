import numpy as np
import pandas as pd
import pytest

from dmharness.contracts.data import Domain, Rows
from dmharness.data.groups import GroupOptions, form_groups
from dmharness.errors import DataError

PEOPLE = {
    "Sex": pd.Categorical(["m", "f", None, "f"]),
    "age": [24.9, 25, np.nan, 60],
    "code": [1.0, 2.0, 2.0, np.nan],
    "owner": [True, False, True, True],
}


def named(wanted, columns=PEOPLE, **options):
    """The name of each row's group."""
    frame = pd.DataFrame(columns)
    train, test = (Rows(part, np.zeros(len(part))) for part in (frame[:2], frame[2:]))
    groups = form_groups(Domain("d", train, test), wanted, GroupOptions(**options))
    return [groups.names[group] for group in (*groups.train, *groups.test)]


@pytest.mark.parametrize(
    ("wanted", "options", "expected"),
    [
        (" sEx ", {}, ["m", "f", "(missing)", "f"]),
        ("code", {}, ["1", "2", "2", "(missing)"]),
        (("owner", "code"), {}, ["True & 1", "False & 2", "True & 2", "True & (missing)"]),
        (
            "age",
            {"cuts": {"AGE": [25, 40, 60]}},
            ["under 25", "25 to under 40", "(missing)", "60 and over"],
        ),
        ("sex", {"pool_except": {"sex": ["M"]}}, ["m", "(other)", "(other)", "(other)"]),
        (
            "age",
            {"cuts": {"age": [25]}, "pool_except": {"age": ["under 25"]}},
            ["under 25", "(other)", "(other)", "(other)"],
        ),
        ("code", {"pool_except": {"code": [2]}}, ["(other)", "2", "2", "(other)"]),
    ],
)
def test_every_row_gets_a_group(wanted, options, expected):
    assert named(wanted, **options) == expected


@pytest.mark.parametrize(
    ("wanted", "columns", "options", "message"),
    [
        ("sx", PEOPLE, {}, "nearest is 'Sex'"),
        ("sex", PEOPLE | {"SEX": list("abab")}, {}, "could be the column 'Sex' or 'SEX'"),
        ("sex", PEOPLE, {"cuts": {"sex": [1]}}, "needs numbers"),
        ("sex", PEOPLE, {"pool_except": {"sex": ["mm"]}}, "no Sex value 'mm'. The nearest is 'm'"),
        ("age", {"age": range(41)}, {}, r"41 different numbers.*cuts: \{age: \[20\]\}"),
        ("town", {"town": list(map(str, range(65)))}, {}, "more than 64 groups"),
        ("town", {"town": ["x"] * 4}, {}, "there is one group"),
    ],
)
def test_unfit_columns_are_refused(wanted, columns, options, message):
    with pytest.raises(DataError, match=message):
        named(wanted, columns, **options)


def test_cuts_must_rise():
    with pytest.raises(ValueError, match="must rise"):
        GroupOptions(cuts={"age": [60, 25]})
