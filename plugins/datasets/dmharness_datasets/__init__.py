"""The datasets that come with dmharness."""

from dmharness import Dataset, hookimpl

from .acs_income import AcsIncome
from .adult import Adult
from .amazon_text import AmazonText
from .bank import Bank
from .communities import Communities, CommunitiesLevels
from .compas import Compas
from .digits import MnistToDigits, MnistToUsps, UspsToMnist
from .german import German
from .heart import Heart
from .histograms import Amazon, OfficeCaltech
from .logits import AgnewsGpt2, Cifar10Resnet20, Cifar100Resnet20, Cifar100Vgg19
from .office31 import Office31
from .taiwan_credit import TaiwanCredit


@hookimpl
def dmharness_datasets() -> list[type[Dataset]]:
    return [
        *(Adult, Bank, Communities, CommunitiesLevels, Compas, German),
        *(Amazon, Heart, MnistToDigits, MnistToUsps, OfficeCaltech, UspsToMnist),
        *(AcsIncome, AmazonText, Office31, TaiwanCredit),
        *(AgnewsGpt2, Cifar10Resnet20, Cifar100Resnet20, Cifar100Vgg19),
    ]
