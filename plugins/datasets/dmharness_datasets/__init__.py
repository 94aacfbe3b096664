"""The datasets that come with dmharness."""

from dmharness.contracts.data import Dataset
from dmharness.hookspecs import hookimpl

from .adult import Adult
from .digits import MnistToDigits, MnistToUsps


@hookimpl
def dmharness_datasets() -> list[type[Dataset]]:
    return [Adult, MnistToDigits, MnistToUsps]
