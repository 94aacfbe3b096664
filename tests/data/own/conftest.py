import numpy as np
import pandas as pd
import pytest

from dmharness.data.own.assembly import read_own_data
from dmharness.data.own.entry import OwnData


@pytest.fixture
def loans():
    generator, rows = np.random.default_rng(0), 80
    return pd.DataFrame(
        {
            "age": generator.integers(18, 80, rows).astype(float),
            "balance": generator.normal(500, 3000, rows).round(2),
            "city": generator.choice(["São Paulo", "Oslo", "Rio, Centro"], rows),
            "opened": pd.to_datetime(generator.integers(18_000, 19_000, rows), unit="D"),
            "owner": generator.random(rows) < 0.5,
            "y": generator.choice(["paid", "default"], rows, p=[0.7, 0.3]),
        }
    ).assign(age=lambda frame: frame.age.mask(frame.index % 9 == 4))


@pytest.fixture
def saved(tmp_path):
    def saved(content, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return saved


@pytest.fixture
def read(saved):
    """The data and the printed summary. Text or bytes stand for a file that holds them."""

    def read(file, needed=(), **keys):
        keys = {"label": "y", "file": file, **keys}
        for role in ("file", "test", "target"):
            if isinstance(keys.get(role), str | bytes):
                keys[role] = saved(keys[role], f"{role}.csv")
        data, summary = read_own_data(OwnData(**keys), needed)
        return data, "\n".join(summary)

    return read


@pytest.fixture
def column(read):
    """What these cells of a column x become, in order, and the summary."""

    def column(cells, separator=";", **keys):
        frame = pd.DataFrame({"x": cells, "k": np.arange(len(cells)) % 3})
        text = frame.assign(y=frame.index % 2).to_csv(sep=separator, index=False)
        data, summary = read(text, test=text, **keys)
        return data.source.train.features.get("x"), summary

    return column
