import numpy as np
import pandas as pd
import pytest
from pydantic import ValidationError
from scipy.special import expit, logit, softmax

from dmharness.errors import DataError

LOGITS = np.random.default_rng(0).normal(0, 2, (60, 3)).astype(np.float32)
PROBABILITIES = softmax(LOGITS.astype(np.float64), axis=1)
BEST = LOGITS.argmax(1)
ONE = expit(LOGITS[:, 0].astype(np.float64))


def table(scores, names, labels):
    return pd.DataFrame(scores, columns=names).assign(y=labels)


def every_row(data):
    parts = [rows for domain in data.domains for rows in (domain.train, domain.test)]
    return np.concatenate([p.features for p in parts]), np.concatenate([p.labels for p in parts])


@pytest.fixture
def archive(tmp_path):
    def archive(name="scores.npz", **arrays):
        np.savez(tmp_path / name, **arrays)
        return tmp_path / name

    return archive


def test_an_array_of_logits_keeps_its_values_and_its_absent_class(read, inputs, archive):
    file = archive(z=LOGITS, embeddings=np.ones((60, 5)), y=2 * (BEST == 2), age=np.arange(60.0))
    data, _ = read(file, logits="z")
    assert (data.is_scores, data.classes) == (True, ("0", "1", "2"))
    features, labels = every_row(data)
    assert features.dtype == np.float32
    assert np.array_equal(labels, 2 * (features.argmax(1) == 2))
    assert np.array_equal(inputs(file, logits="z"), LOGITS)


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (["dog", "cat", "cow"], ["Dog", "cat", "cow"]),
        (["p_car", "p_cat", "p_sea_cow"], ["car", "cat", "sea cow"]),
        (["P(>50K)", "P(<10K)", "P(10K to 50K)"], [">50K", "<10K", "10K to 50K"]),
        (["p3", "p1", "p2"], [3, 1, 2]),
        (["low", "high", "other"], [0, 1, 2]),
    ],
)
def test_columns_are_matched_with_their_classes(read, names, classes):
    text = table(PROBABILITIES, names, np.array(classes)[BEST]).assign(age=BEST).to_csv(index=False)
    data, summary = read(text, probabilities=names)
    features, labels = every_row(data)
    assert data.classes == tuple(map(str, classes))
    assert np.array_equal(features.argmax(1), labels)
    assert np.sort(np.exp(features), None) == pytest.approx(np.sort(PROBABILITIES, None), rel=1e-5)
    assert "the label has the highest in 100.0%" in summary


@pytest.mark.parametrize(
    ("names", "classes", "cause"),
    [
        (["a", "b", "c"], ["cat", "dog", "cow"], "cannot be matched"),
        (["p_cat", "p_dog"], ["cat", "dog", "dgo"], "has 'dgo', which"),
        (["a", "b", "c"], [None] * 3, "has no values"),
        (["a", "b", "c"], [1, 2, 3], "has '3', which cannot be matched.*from 0 to 2"),
        (["p2", "p0", "p1"], [0, 1, 2], "or go by their names"),
        (["p1", "p2", "p3"], [1, 2, 2], "or go by their names"),
        (["p_yes", "p_no"], [0, 1, 1], "or go by their names"),
        (["score"], ["spam", "ham", "ham"], "could be the score of 'ham' or of 'spam'"),
        (["score_0"], [0, 1, 1], "could be the score of '0' or of '1'"),
        (["score"], [0, 1, 2], "3 classes, and a single score needs two"),
    ],
)
def test_a_doubtful_match_is_refused(read, names, classes, cause):
    with pytest.raises(DataError, match=cause):
        read(table(LOGITS[:, : len(names)], names, np.array(classes)[BEST]), logits=names)


@pytest.mark.parametrize(
    ("name", "classes", "keys"),
    [
        ("p", ["0", "1"], {}),
        ("p", ["no", "yes"], {}),
        ("p", ["spam", "ham"], {"positive": "ham"}),
        ("p_spam", ["ham", "spam"], {}),
        ("p_not_spam", ["spam", "not spam"], {}),
    ],
)
def test_a_single_score_is_that_of_the_positive_class(read, inputs, name, classes, keys):
    frame = table(ONE, [name], np.array(classes)[(ONE > 0.5) * 1])
    data, _ = read(frame, probabilities=name, **keys)
    features, labels = every_row(data)
    assert data.classes == tuple(classes)
    assert np.array_equal(features.argmax(1), labels)
    found = inputs(frame.assign(**{name: logit(ONE)}), logits=name, **keys)
    assert softmax(found, axis=1)[:, 1] == pytest.approx(ONE, rel=1e-5)


def test_the_positive_class_comes_second_wherever_its_column_is(read, new_rows):
    frame = table(np.column_stack([ONE, 1 - ONE]), ["yes", "no"], np.where(ONE > 0.5, "yes", "no"))
    data, _ = read(frame, probabilities=["yes", "no"])
    features, labels = every_row(data)
    assert data.classes == ("no", "yes")
    assert np.array_equal(features.argmax(1), labels)
    for source in ("No;Yes\n10%;90%\n", np.array([[0.9, 0.1]])):
        assert np.exp(new_rows(data, source)[0]) == pytest.approx([0.1, 0.9])


@pytest.mark.parametrize(
    ("kind", "row", "cause"),
    [
        ("probabilities", [0.5, 0.3, 0.1], r"position 7 \(1 row in all\).* do not sum to 1"),
        ("probabilities", [1.2, -0.2, 0], "do not lie between 0 and 1"),
        ("probabilities", [np.nan, 0.5, 0.5], "missing or infinite"),
        ("logits", [-np.inf, 0, 0], "missing or infinite"),
        ("logits", [0.2, 0.3, 0.5], "look like probabilities"),
    ],
)
def test_invalid_scores_are_refused(read, archive, kind, row, cause):
    scores = PROBABILITIES.copy()
    scores[7] = row
    with pytest.raises(DataError, match=cause):
        read(archive(p=scores, y=BEST), **{kind: "p"})


def test_rounded_probabilities_are_accepted_and_their_zeros_stay_near(inputs, archive):
    rounded = PROBABILITIES.round(2)
    assert (rounded == 0).any()
    assert not np.allclose(rounded.sum(1), 1)
    found = np.exp(inputs(archive(p=rounded, y=BEST), probabilities="p"))
    assert found.sum(1) == pytest.approx(1, abs=1e-6)
    assert found[rounded == 0] == pytest.approx(0.005, rel=0.03)
    assert np.array_equal(found.argmax(1), rounded.argmax(1))


def test_equal_scores_are_no_copies_but_entities_still_count(read, archive):
    scores, labels = np.tile(LOGITS, (3, 1)), np.tile(BEST, 3)
    test, target = archive("test.npz", z=LOGITS, y=BEST), archive("target.npz", z=LOGITS)
    data, _ = read(archive(z=scores, y=labels), logits="z", test=test, target=target)
    assert np.array_equal(data.source.test.features, LOGITS)
    assert (data.source.train.entities, len(data.target.test.labels)) == (None, 12)
    frame = table(scores, list("abc"), labels).assign(patient_id=np.arange(180) // 6)
    source = read(frame, logits=list("abc"))[0].source
    assert not set(source.train.entities) & set(source.test.entities)
    assert set(np.bincount(source.test.entities)) == {0, 6}


def test_new_scores_in_every_form(read, archive, new_rows):
    data, _ = read(archive(p=ONE, y=ONE > 0.5), probabilities="p")
    further = archive("new.npz", other=LOGITS, p=ONE)
    for source in (ONE, ONE.tolist(), pd.Series(ONE), ONE[:, None], further):
        assert np.exp(new_rows(data, source))[:, 1] == pytest.approx(ONE, rel=1e-5)
    with pytest.raises(DataError, match=r"needs the shape \[rows, 1\]"):
        new_rows(data, PROBABILITIES)
    with pytest.raises(DataError, match="do not lie between 0 and 1"):
        new_rows(data, LOGITS[:, 0])


def test_scores_are_the_only_inputs(read):
    frame = table(LOGITS, list("abc"), BEST).assign(sex=["F", "M"] * 30)
    with pytest.raises(DataError, match="names the column 'sex', but with `logits`"):
        read(frame, ["sex"], logits=list("abc"))
    for keys in ({"probabilities": "a"}, {"regression": True}, {"features": "a"}):
        with pytest.raises(ValidationError, match="exclude each other"):
            read(frame, logits="a", **keys)


@pytest.mark.parametrize(
    ("frame", "keys"),
    [
        (table(ONE, ["p_buy"], np.where(ONE > 0.5, "buy", "leave")), {"positive": "leave"}),
        (table(np.c_[ONE, 1 - ONE], ["p_buy", "p_leave"], 1 * (ONE > 0.5)), {}),
    ],
)
def test_scores_that_are_those_of_the_other_class_are_refused(read, frame, keys):
    with pytest.raises(DataError, match="so it belongs to another class"):
        read(frame, label="y", probabilities=list(frame.columns[:-1]), **keys)
