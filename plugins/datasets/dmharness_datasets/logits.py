"""The scores that trained networks gave to their test sets, for recalibration."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from dmharness import Data, Dataset

from .files import AGNEWS_GPT2, CIFAR10_RESNET20, CIFAR100_RESNET20, CIFAR100_VGG19
from .splits import split_domain

_SCORES = "The scores are from Luciana Ferrer's repository expected_cost, MIT."
_CIFAR = f"CIFAR: Krizhevsky (2009), with the networks of chenyaofo. {_SCORES}"


class _StoredLogits(Dataset):
    """Its `files` are the scores [n, classes], and then the labels [n]."""

    is_scores = True

    def load(self, paths: Mapping[str, Path]) -> Data:
        scores, targets = (np.load(paths[file.path]) for file in self.files)
        logits, labels = scores.astype(np.float32), targets.astype(np.int64)
        classes = tuple(map(str, range(logits.shape[1])))
        return Data(classes, split_domain(self.name, logits, labels, every=2), is_scores=True)


class Cifar10Resnet20(_StoredLogits):
    """The logits of a ResNet-20 on the test images of CIFAR-10."""

    name, credit, files = "cifar10-resnet20", _CIFAR, CIFAR10_RESNET20


class Cifar100Resnet20(_StoredLogits):
    """The logits of a ResNet-20 on the test images of CIFAR-100."""

    name, credit, files = "cifar100-resnet20", _CIFAR, CIFAR100_RESNET20


class Cifar100Vgg19(_StoredLogits):
    """The logits of a VGG-19 on the test images of CIFAR-100."""

    name, credit, files = "cifar100-vgg19", _CIFAR, CIFAR100_VGG19


class AgnewsGpt2(_StoredLogits):
    """The zero-shot log-probabilities of GPT-2 for the four topics of AG News."""

    name, files = "agnews-gpt2", AGNEWS_GPT2
    credit = f"AG News: Zhang, Zhao and LeCun (2015). {_SCORES}"
