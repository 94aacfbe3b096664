"""The errors that are reported to the user as a message, without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A bad spec, bad data or bad usage. The command line exits with status 2."""


class SpecError(UserError):
    """The spec cannot be run as written."""


class DataError(UserError):
    """Data is missing, damaged or unfit for the task."""


class PluginError(UserError):
    """A plugin that the run needs is broken or ambiguous."""


class PredictionWarning(UserWarning):
    """A saved model has answered, but there is a reason to doubt its answers."""


def suggest(name: object, valid: Iterable[str]) -> str:
    """A sentence with the valid name nearest to `name`, and the other choices."""
    choices = sorted(valid)
    if not choices:
        return "There are none to choose from."
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.0)[0]
    return f"The nearest is '{by_lower_case[nearest]}' (valid: {', '.join(choices)})."
