"""Rivals that change the task loss or add to it, and match no distributions."""

from dmharness import Method, hookimpl

from .consistency import Consistency
from .focal import Focal
from .group_dro import GroupDRO
from .information import InformationMaximisation
from .label_smoothing import LabelSmoothing
from .mcc import MinimumClassConfusion
from .neighbours import NeighbourConsistency
from .reweighing import Reweighing
from .self_training import SelfTraining
from .v_rex import VREx


@hookimpl
def dmharness_methods() -> list[type[Method]]:
    return [
        Consistency,
        Focal,
        GroupDRO,
        InformationMaximisation,
        LabelSmoothing,
        MinimumClassConfusion,
        NeighbourConsistency,
        Reweighing,
        SelfTraining,
        VREx,
    ]
