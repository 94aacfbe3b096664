"""The unbalanced Sinkhorn divergence (Séjourné et al. 2019).

The transport plan may create and destroy mass, at reach² times the KL divergence of each of its
marginals from the cloud's weights. Mass with no partner within about `reach` stays where it is, so
groups whose classes differ in frequency are not forced to match across classes.
"""

from typing import Annotated

from pydantic import Field

from dmharness.contracts.options import Search

from .entropic import EntropicMethod


class UnbalancedSinkhorn(EntropicMethod):
    """Entropic transport that may leave mass unmatched, for label shift."""

    name = "unbalanced-sinkhorn"

    class Options(EntropicMethod.Options):
        weight: Annotated[float, Field(ge=0), Search(0.05, 100.0)] = 0.5
        blur: Annotated[float, Field(gt=0), Search(0.05, 1.0)] = 0.05
        reach: Annotated[float, Field(gt=0), Search(0.4, 2.0)] = 1.0
