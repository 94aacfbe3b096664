import numpy as np
import pandas as pd
import pytest
from pydantic import ValidationError

from dmharness.contracts.data import UNLABELLED
from dmharness.errors import DataError


@pytest.fixture
def visits():
    generator, sites = np.random.default_rng(0), ["Oslo"] * 100 + ["Rome"] * 150 + ["Bern"] * 50
    return pd.DataFrame(
        {
            "site": sites,
            "x": np.arange(300) + 0.5,
            "noise": generator.normal(size=300),
            "y": generator.choice(["no", "yes"], 300),
        }
    )


def rows_of(rows):
    return rows.features["x"].to_numpy().astype(int)


def test_each_value_is_a_domain_and_no_input(read, visits, new_rows):
    table = visits.assign(code=visits["site"].str[0], w=visits["x"] * 2)
    table.loc[3, "site"] = " oslo"
    data, summary = read(table.to_csv(index=False), domain="Site", weights="w")
    assert ([d.name for d in data.domains], data.target) == (["Rome", "Bern", "Oslo"], None)
    for domain in data.domains:
        own = np.flatnonzero(visits["site"] == domain.name)
        assert sorted([*rows_of(domain.train), *rows_of(domain.test)]) == own.tolist()
        assert len(domain.test.labels) == pytest.approx(len(own) / 5, abs=1)
        for rows in (domain.train, domain.test):
            assert list(rows.features) == ["noise", "x"]
            assert rows.labels.tolist() == (visits["y"][rows_of(rows)] == "yes").tolist()
            assert rows.weights.tolist() == (2 * rows.features["x"]).tolist()
    assert "a copy of 'site'" in summary
    assert new_rows(data, "x,noise\n1,2\n").to_dict("list") == {"noise": [2], "x": [1]}


def test_a_domain_may_have_no_labels(read, visits):
    table = visits.assign(outcome=visits["y"].map({"no": 0, "yes": 1}))
    table.loc[table["site"] == "Rome", "y"] = None
    table.loc[0, "y"] = None
    data, summary = read(table, domain="site")
    oslo, _, rome = data.domains
    assert (oslo.name, len(oslo.train.labels) + len(oslo.test.labels)) == ("Oslo", 99)
    assert [*rome.train.labels, *rome.test.labels] == [UNLABELLED] * 150
    assert "'Rome' (120 and 30, no labels)" in summary
    assert "outcome" not in oslo.train.features, "a copy of the label, where there is one"


@pytest.mark.parametrize("keys", [{}, {"split_by": "patient_id"}, {"time": "day"}])
def test_no_entity_is_trained_on_and_tested_in_any_domains(read, visits, keys):
    patients = np.arange(300) // 3
    patients[::10] = np.random.default_rng(0).integers(100, size=30)
    table = visits.assign(patient_id=patients, day=np.arange(300) // 2)
    data, _ = read(table, domain="site", **keys)
    trained, tested = (
        {patients[row] for domain in data.domains for row in rows_of(getattr(domain, part))}
        for part in ("train", "test")
    )
    assert not trained & tested
    for domain in data.domains:
        assert len(domain.test.labels) >= 3
        if "time" in keys:
            assert domain.train.times.max() < domain.test.times.min()


def test_a_test_file_serves_the_domains_that_it_has(read, visits):
    test = visits[90:120].assign(x=lambda frame: frame["x"] + 1000)
    rome, bern, oslo = read(visits, domain="site", test=test)[0].domains
    assert (rows_of(oslo.test).tolist(), len(oslo.train.labels)) == ([*range(1090, 1100)], 100)
    assert rows_of(rome.test).tolist() == [*range(1100, 1120)]
    assert (len(bern.train.labels), len(bern.test.labels)) == (40, 10)
    with pytest.raises(DataError, match="'Paris' is not a domain of `file`"):
        read(visits, domain="site", test=test.assign(site="Paris"))


def test_an_array_can_name_the_domains(read, visits, tmp_path):
    arrays = {"z": visits[["x", "noise"]], "y": visits["y"] == "yes", "site": visits.index // 100}
    np.savez(tmp_path / "rows.npz", **arrays)
    for keys in ({}, {"logits": "z"}):
        data, _ = read(tmp_path / "rows.npz", domain="site", **keys)
        assert [set(d.test.features[:, 0] // 100) for d in data.domains] == [{0}, {1}, {2}]


@pytest.mark.parametrize(
    ("rows", "site", "cause"),
    [
        (7, None, "position 7, column 'site'.* needs a value in every row"),
        (7, "Nice", "the domain 'Nice' has 1 row"),
        (slice(None), "Oslo", "only the value 'Oslo'"),
    ],
)
def test_unusable_domains_are_refused(read, visits, rows, site, cause):
    visits.loc[rows, "site"] = site
    with pytest.raises(DataError, match=cause):
        read(visits, domain="site")


@pytest.mark.parametrize("key", ["label", "split_by", "time", "target"])
def test_the_domain_has_no_second_role(read, visits, key):
    with pytest.raises(ValidationError, match=f"`{key}`"):
        read(visits, domain="site", **{key: "site"})
