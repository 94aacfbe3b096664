"""Each loader on made-up rows in its publisher's format, and on the real files if at hand."""

import bz2
import hashlib
import os
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from dmharness.plugins.datasets.dmharness_datasets import communities, dmharness_datasets, files
from dmharness.plugins.datasets.dmharness_datasets.splits import every_nth
from scipy.io import savemat

from dmharness.data.files import load_datasets
from dmharness.errors import DataError
from dmharness.execution.preflight import checked_problem

DATASETS = {dataset.name: dataset for dataset in dmharness_datasets()}


@pytest.fixture
def load(tmp_path):
    def load(name, content):
        paths = {file.path: tmp_path / Path(file.path).name for file in DATASETS[name].files}
        for path in paths.values():
            savemat(path, content) if isinstance(content, dict) else path.write_text(content)
        return DATASETS[name]().load(paths)

    return load


def whole(domain):
    splits = (domain.train, domain.test)
    return pd.concat([pd.DataFrame(rows.features).assign(y=rows.labels) for rows in splits])


def test_every_third_row_of_each_stratum_is_held_out():
    assert np.flatnonzero(every_nth(3, [1, 0, 1, 0, 1, 0, 0])).tolist() == [2, 5]
    labels, groups = np.random.default_rng(0).integers(3, size=(2, 500))
    held_out = every_nth(3, labels, groups)
    for stratum in (labels, 3 * labels + groups):
        assert np.bincount(stratum[held_out]) == pytest.approx(np.bincount(stratum) / 3, abs=0.99)


def test_compas_filters_rows_and_picks_columns_by_name(load):
    header = (
        "name,two_year_recid,age,race,days_b_screening_arrest,is_recid,c_charge_degree,score_text,"
        "sex,juv_fel_count,juv_misd_count,juv_other_count,priors_count,decile_score,priors_count"
    )
    kept = ["1,20,Asian,-30,1,F,Low", "0,21,Native American,30,0,M,High", "0,22,Hispanic,0,0,F,Low"]
    left_out = ["31,0,F,Low", "-31,0,F,Low", ",0,F,Low", "0,-1,F,Low", "0,0,O,Low", "0,0,F,N/A"]
    rows = [*kept, *(f"0,99,Other,{row}" for row in left_out)]
    data = load("compas", "\n".join([header, *(f'"A, B",{r},Male,0,0,0,4,9,4' for r in rows)]))
    table = whole(data.source).sort_values("age")
    expected = [[20, "Other", 1], [21, "Other", 0], [22, "Hispanic", 0]]
    assert table[["age", "race", "y"]].to_numpy().tolist() == expected
    assert not {"name", "is_recid", "score_text", "decile_score", "priors_count.1"} & set(table)


def test_german_is_the_publishers_file_with_status_and_age_as_groups():
    unpacked = hashlib.sha256(bz2.decompress(files.GERMAN.bundled.read_bytes())).hexdigest()
    assert unpacked == "b21f3d81db8071257d5ff1deaeba1fd4303b62712e6fcc9715c7a86202cb5871"
    data = load_datasets([DATASETS["german"]], None, pytest.fail)["german"].data
    table = whole(data.source)
    assert (data.classes[1], table["y"].sum(), len(data.source.test.labels)) == ("good", 700, 333)
    assert table["personal_status"].value_counts().to_dict() == {
        "divorced or separated man": 50,
        "single man or non-single woman": 310,
        "married or widowed man": 548,
        "single woman": 92,
    }
    assert (table["age_group"] == "25 or under").sum() == 190
    assert not {"age", "sex"} & set(table)


@pytest.mark.parametrize(
    "entry",
    [
        {"task": "fairness"},
        {"task": "fairness", "sensitive": ["Sex", "age_group"]},
        {"task": "calibration", "group": "sex"},
    ],
)
def test_german_says_why_it_has_no_sex(cell_of, dataset, entry):
    table = cell_of("erm", {**entry, "dataset": "german"}).table
    with pytest.raises(DataError, match="single men and non-single women share one code"):
        checked_problem(table, dataset("german"), print)


def test_german_is_large_enough_for_groups_by_personal_status(cell_of, dataset):
    entry = {"task": "fairness", "dataset": "german", "sensitive": "personal_status"}
    assert len(checked_problem(cell_of("erm", entry).table, dataset("german"), print).groups) == 4


def test_the_bundled_files_stay_under_3_mb():
    assert sum(path.stat().st_size for path in files.GERMAN.bundled.parent.iterdir()) < 3_000_000


def test_bank_drops_the_duration_and_groups_the_age(load):
    rows = [
        f'{age};"unknown";{age};300;"{"yes" if age > 25 else "no"}"' for age in (24, 25, 60, 61)
    ]
    data = load("bank", "\n".join(['"age";"job";"balance";"duration";"y"', *rows]))
    table = whole(data.source).sort_values("balance")
    assert list(table) == ["job", "balance", "age_group", "y"]
    assert (table["age_group"] == "25 to 60").tolist() == [False, True, True, False]
    assert table["y"].tolist() == [0, 0, 1, 1]


def test_communities_as_a_rate_and_as_levels(load):
    rates = [0.0, 0.09, 0.1, 0.25, 0.26, 1.0]
    table = pd.DataFrame(0.5, range(6), communities.NAMES.split()).assign(
        communityname="Town",
        racepctblack=[0.06] * 3 + [0.07] * 3,
        PolicCars=[0.1, *"?????"],
        OtherPerCap=["?", *[0.1] * 5],
        ViolentCrimesPerPop=rates,
    )
    text = table.to_csv(header=False, index=False)
    real, levels = load("communities", text), load("communities-levels", text)
    assert (real.classes, levels.classes) == ((), ("low", "medium", "high"))
    assert [d.source.train.labels.dtype for d in (real, levels)] == [np.float64, np.int64]
    assert real.source.test.features.equals(levels.source.test.features)
    loaded = whole(real.source).assign(level=whole(levels.source)["y"].array).sort_values("y")
    assert (loaded["y"].tolist(), loaded["level"].tolist()) == (rates, [0, 0, 1, 1, 2, 2])
    assert (loaded["race"] == "higher Black share").tolist() == [False] * 3 + [True] * 3
    assert set(table) - set(loaded) == {
        *("state", "county", "community", "communityname", "fold"),
        *("racepctblack", "PolicCars", "ViolentCrimesPerPop"),
    }


def test_heart_marks_what_was_not_measured(load):
    rows = ["1.0,1.0,4.0,0,200,0,0,150,0,0,1,0,7.0,3", "2,0,2,120,0,?,0,?,0,.5,?,?,?,0"]
    data = load("heart", "\n".join(rows))
    assert [d.name for d in data.domains] == ["cleveland", "hungary", "switzerland", "long-beach"]
    first, second = (row for _, row in whole(data.target).iterrows())
    assert list(first.index[first.isna()]) == ["trestbps"]
    assert list(second.index[second.isna()]) == ["chol", "fbs", "thalach", "slope", "ca", "thal"]
    assert first[["sex", "thal", "oldpeak", "y"]].tolist() == ["Male", "reversible defect", 0, 1]
    assert second["y"] == 0


@pytest.mark.parametrize(("name", "stored"), [("office-caltech", [1, 10]), ("amazon", [0, 1])])
def test_histograms_become_roots_of_shares(load, name, stored):
    counts = np.array([[90, 160, 0], [0, 0, 0]], np.uint8)
    data = load(name, {"fts": counts, "labels": np.array(stored, np.uint8)[:, None]})
    assert len({domain.name for domain in data.domains}) == 4
    rows = data.others[1].train
    assert rows.labels.tolist() == [0, len(data.classes) - 1]
    assert rows.features == pytest.approx(np.array([[0.6, 0.8, 0], [0, 0, 0]]))


def assert_repeats_stay_together(domain, content):
    train, test = (rows.features.iloc[:, 0].map(content) for rows in (domain.train, domain.test))
    assert len(test)
    assert not set(train) & set(test)
    assert pd.factorize(train)[0].tolist() == pd.factorize(domain.train.entities)[0].tolist()


def test_office31_lists_photographs_and_keeps_identical_files_together(tmp_path):
    for domain, kind, index in product(("amazon", "dslr", "webcam"), ("mug", "bike"), range(8)):
        file = tmp_path / domain / "images" / kind / f"frame_{index}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{domain} {kind} {index // 2}")
    data = DATASETS["office31"]().load({"office31": tmp_path})
    assert (data.classes, data.media) == (("bike", "mug"), {"image": "image"})
    assert [domain.name for domain in data.domains] == ["amazon", "dslr", "webcam"]
    for domain in data.domains:
        table = whole(domain)
        shown = [Path(file).read_text().split()[:2] for file in table["image"]]
        assert shown == [[domain.name, data.classes[label]] for label in table["y"]]
        assert len(table) == 16
        assert_repeats_stay_together(domain, lambda file: Path(file).read_text())


@pytest.mark.parametrize("reviewer", ["", "<reviewer>\nAnn\n</reviewer>\n"])
def test_amazon_text_reads_the_mirrors_files_and_the_reduced_ones(tmp_path, reviewer):
    paths = {file.path: tmp_path / file.path for file in DATASETS["amazon-text"].files}
    for path in paths.values():
        reviews = (
            f"<review>\n<rating>\n5.0\n</rating>\n<title>\nTake {index}\n</title>\n{reviewer}"
            f"<review_text>\n&quot;{path.stem}&quot; & <b>\x1a\n\n{index // 2}\n</review_text>\n"
            "</review>\n"
            for index in range(8)
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"<data>\n{''.join(reviews)}</data>" if reviewer else "".join(reviews))
    data = DATASETS["amazon-text"]().load(paths)
    assert (data.media, data.target.name) == ({"text": "text"}, "kitchen")
    assert set(map(tuple, whole(data.source).to_numpy())) == {
        (f'Take {index}\n"{data.classes[label]}" & <b>\x1a\n\n{index // 2}', label)
        for index, label in product(range(8), range(2))
    }
    assert_repeats_stay_together(data.source, lambda text: text.partition("\n")[2])


def test_acs_income_has_codes_as_categories_and_named_groups(load):
    rows = ["18.0,4.0,18.0,5.0,3930.0,35.0,17.0,7.0,1.0,2.0,False", "50,1,22,1,10,24,0,40,2,4,True"]
    header = "AGEP,COW,SCHL,MAR,OCCP,POBP,RELP,WKHP,SEX,RAC1P,PINCP"
    data = load("acs-income", "\n".join([header, *rows]))
    assert (data.source.name, data.target.name, len(data.domains)) == ("md", "ms", 16)
    table = whole(data.others[-1])
    assert list(table.select_dtypes("number")) == ["age", "hours_per_week", "y"]
    assert table[["age", "occupation", "sex", "race", "y"]].to_numpy().tolist() == [
        [18, "3930", "Male", "Black", 0],
        [50, "10", "Female", "Other", 1],
    ]


def test_taiwan_credit_names_its_codes(load):
    header = "LIMIT_BAL,SEX,EDUCATION,MARRIAGE,PAY_0,default payment"
    table = whole(load("taiwan-credit", f"{header}\n200,2,2,1,-1,1\n900,1,6,0,2,0").source)
    assert table.to_numpy().tolist() == [
        [200, "Female", "university", "married", -1, 1],
        [900, "Male", "other", "other", 2, 0],
    ]


def real(name):
    folder = Path(os.environ.get("DMHARNESS_DATA", os.devnull))
    if not all((folder / file.path).exists() for file in DATASETS[name].files):
        pytest.skip(f"$DMHARNESS_DATA lacks the files of {name}")
    return load_datasets([DATASETS[name]], folder, pytest.fail, download=False)[name].data


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("compas", [[3363, 2809]]),
        ("bank", [[39_922, 5289]]),
        ("communities-levels", [[679, 662, 653]]),
        ("taiwan-credit", [[23_364, 6636]]),
        ("amazon-text", [[1000, 1000]] * 4),
        ("heart", [[164, 139], [188, 106], [8, 115], [51, 149]]),
        ("amazon", [[1000, 1000], [1000, 999], [1000, 999], [1000, 998]]),
        (
            "office-caltech",
            [
                [92, 82, 94, 99, 100, 100, 99, 100, 94, 98],
                [151, 110, 100, 138, 85, 128, 133, 94, 87, 97],
                [12, 21, 12, 13, 10, 24, 22, 12, 8, 23],
                [29, 21, 31, 27, 27, 30, 43, 30, 27, 30],
            ],
        ),
    ],
)
def test_the_real_files_have_their_known_counts(name, counts):
    assert [np.bincount(whole(domain)["y"]).tolist() for domain in real(name).domains] == counts


def test_the_real_photographs_and_states_have_their_known_sizes():
    office, states = real("office31"), real("acs-income").domains
    assert [len(whole(domain)) for domain in office.domains] == [2817, 498, 795]
    assert (len(office.classes), sum(len(whole(state)) for state in states)) == (31, 649_574)


@pytest.mark.parametrize(
    ("name", "accuracy"),
    [
        ("cifar10-resnet20", 0.926),
        ("cifar100-resnet20", 0.6883),
        ("cifar100-vgg19", 0.7387),
        ("agnews-gpt2", 0.4153),
    ],
)
def test_the_real_logits_are_halved_and_have_their_networks_accuracy(name, accuracy):
    data = real(name)
    train, test = data.source.train, data.source.test
    assert data.is_scores
    assert np.bincount(train.labels).tolist() == np.bincount(test.labels).tolist()
    right = [rows.features.argmax(1) == rows.labels for rows in (train, test)]
    assert np.mean(right) == pytest.approx(accuracy, abs=1e-4)


def test_the_real_communities_have_their_known_mean_and_groups():
    table = whole(real("communities").source)
    assert table["y"].mean() == pytest.approx(0.238, abs=5e-4)
    assert table["race"].value_counts().tolist() == [1024, 970]


@pytest.mark.parametrize("sensitive", ["race", ["sex", "race"]])
def test_every_group_of_the_real_compas_can_be_evaluated(cell_of, sensitive):
    task = {"task": "fairness", "dataset": "compas", "sensitive": sensitive}
    problem = cell_of("erm", task).table.default_task().prepare(real("compas"), 0, 0.2)
    assert np.bincount(problem.validation.groups).min() >= 5


@pytest.mark.parametrize(
    "name", ["mnist-digits", "heart", "amazon", "office-caltech", "office31", "amazon-text"]
)
def test_the_declared_domains_are_those_that_are_read(installed, name):
    assert installed.datasets[name].plugin.domains == tuple(d.name for d in real(name).domains)
