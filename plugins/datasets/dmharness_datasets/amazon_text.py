"""The Multi-Domain Sentiment Dataset as its reviewers wrote it, for a text backbone."""

import html
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from dmharness import Data, Dataset, Domain

from .files import AMAZON_TEXT
from .splits import split_domain

# The files only resemble XML: they have bare ampersands and control characters.
_REVIEW = re.compile(
    r"^<title>$(?P<title>.*?)^</title>$.*?^<review_text>$(?P<body>.*?)^</review_text>$",
    re.DOTALL | re.MULTILINE,
)


class AmazonText(Dataset):
    """The text of reviews of books, kitchenware (the target), DVDs and electronics."""

    name = "amazon-text"
    credit = "Amazon reviews: Blitzer, Dredze and Pereira (2007)."
    files = tuple(file for pair in AMAZON_TEXT.values() for file in pair)
    domains = tuple(AMAZON_TEXT)

    def load(self, paths: Mapping[str, Path]) -> Data:
        table = pd.DataFrame(
            [
                (domain, label, f"{title}\n{body}", body)
                for domain, pair in AMAZON_TEXT.items()
                for label, file in enumerate(pair)
                for title, body in _reviews(paths[file.path])
            ],
            columns=["domain", "label", "text", "body"],
        )
        # A review that was posted again under another title is still the same review.
        labels, entities = table["label"].to_numpy(np.int64), pd.factorize(table["body"])[0]

        def domain(name: str) -> Domain:
            own = np.asarray(table["domain"] == name)
            return split_domain(name, table.loc[own, ["text"]], labels[own], entities=entities[own])

        source, target, *others = map(domain, AMAZON_TEXT)
        return Data(("negative", "positive"), source, target, tuple(others), media={"text": "text"})


def _reviews(path: Path) -> Iterator[tuple[str, str]]:
    """Yield each title and body. The rating is never read, since the label was cut from it."""
    for review in _REVIEW.finditer(path.read_text("utf-8", errors="replace")):
        yield html.unescape(review["title"].strip()), html.unescape(review["body"].strip())
