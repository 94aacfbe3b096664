"""What a spec may say about calibration."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dmharness import Circumstances, DecisionOptions, Search, Task
from dmharness.data.domains import DomainOptions
from dmharness.data.groups import Columns, GroupOptions

Condition = Literal["inputs", "forecast", "top_label", "group", "none"]


class CalibrationOptions(DomainOptions, GroupOptions, DecisionOptions, Task.Options):
    condition: Condition = "inputs"
    """What is conditioned on when the forecast label is compared with the true one."""
    group: Columns | None = None
    """Columns that form groups. Whatever the condition, the worst group's error is reported."""
    input_scale: Annotated[float, Field(gt=0), Search(0.1, 2.0)] = 0.5
    """The root mean square norm of the condition, where two different labels lie 1 apart."""
    points_per_row: Annotated[int, Field(ge=2)] = 4
    """The most outcomes that stand for one forecast. Matching costs about its square."""

    @model_validator(mode="after")
    def _refuse_what_would_be_ignored(self) -> Self:
        if self.condition == "group" and self.group is None:
            raise ValueError("`condition: group` needs the column, as in `group: sex`")
        ignored = {"none": "input_scale", "top_label": "points_per_row"}.get(self.condition)
        if ignored in self.model_fields_set:
            raise ValueError(f"`{ignored}` has no effect with `condition: {self.condition}`")
        self.refuse_other_columns(self.group or (), "group")
        return self

    def keys_without_effect(self, table: Circumstances) -> dict[str, str]:
        if not table.matches:
            cause = "it shapes the clouds that a method matches, and only erm runs"
            return {"input_scale": cause, "points_per_row": cause}
        if table.classes == 2:
            return {"points_per_row": "a forecast of two classes always has two outcomes"}
        return {}
