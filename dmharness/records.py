"""The stored results of a run: the format of manifest.json, results.csv and trials.csv."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

FORMAT_VERSION = 2
"""Format 2 only adds optional fields and columns, so format 1 is read as it is."""
MANIFEST_FILE = "manifest.json"
RESULTS_FILE = "results.csv"
TRIALS_FILE = "trials.csv"
STANDINGS_FILE = "standings.csv"

Role = Literal["method", "rival", "baseline", "reference", "oracle"]
Status = Literal["ok", "failed", "skipped"]

CELL_COLUMNS = ("table", "task", "dataset", "site", "method")
RUN_COLUMNS = (
    *("seed", "role", "status", "reason", "weight", "steps", "train_seconds", "evaluate_seconds"),
    *("inputs", "selection_score"),
)
METRIC_COLUMNS = (
    *("accuracy", "nll", "brier", "ece", "ece_scaled", "dp_ratio", "dp_gap"),
    *("source_accuracy", "target_accuracy"),
    *("sinkhorn", "sinkhorn_null", "mmd", "mmd_null", "probe_auc", "rank"),
)
RESULT_COLUMNS = (*CELL_COLUMNS, *RUN_COLUMNS, *METRIC_COLUMNS)
"""Always present, in this order. The other metrics of the tasks follow them."""
BACKBONE_COLUMN = "backbone"
DOMAIN_COLUMNS = ("source", "target")
LATER_COLUMNS = (*DOMAIN_COLUMNS, BACKBONE_COLUMN)
"""They follow those, and are empty where they do not apply. Earlier results lack them."""
STANDINGS_COLUMNS = ("table", "method", "role", "place", "score", "low", "high")
BLOCKS = 20
"""The jackknife leaves out one of this many fixed blocks of rows at a time."""
JACKKNIFE = "jackknife"
"""The column that holds, as JSON, how a run's metrics change without each block. Each metric has
a unit, and then each block's change as a whole number of those units."""
TRIAL_COLUMNS = (*CELL_COLUMNS, "trial", "selected", "oracle_selected", *RUN_COLUMNS)
"""Followed by the other hyperparameters, as `method.blur` or `train.learning_rate`, and metrics."""


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Column(Record):
    """A metric in a task's table."""

    name: str
    title: str
    better: Literal["higher", "lower"]
    bounds: tuple[float | None, float | None] | None = None
    """The least and the greatest possible value. Those of the standard metrics are known."""

    @property
    def sign(self) -> int:
        """The direction in which it gets better."""
        return 1 if self.better == "higher" else -1


class CellRecord(Record):
    """A row of a table that was trained, or was meant to be."""

    method: str
    role: Role
    status: Status | Literal["missing"]
    """`missing` is a cell that `--only` left out and that no earlier run has finished."""
    reason: str = ""
    trial: int | None = None
    """The selected trial, if the cell was tuned."""
    hyperparameters: dict[str, int | float] = {}
    options: dict[str, Any] = {}
    search: dict[str, dict[str, Any]] = {}
    listed: bool = True
    """False for a rival that the task added to the table. Its model is never saved."""
    caveats: list[str] = []
    """Sentences that must accompany a recommendation of this row."""
    saved: dict[str, float | str] = {}
    """The metrics of the model that would be saved: the average of the folds' models."""


class ReportRecord(Record):
    """The report that judges a table. Rendering refuses to go on without it."""

    task: str
    """The task that it was written for: the table's own, or one that this derives from."""
    source: str
    """Its package, or the file or module that was added."""
    added: bool


class BackboneRecord(Record):
    """The pretrained model whose features a table is trained on."""

    name: str
    revision: str
    """Its commit on the Hugging Face Hub, or for a folder the digest of its files."""


class PartRecord(Record):
    """Marks a table as one column of a larger one, which also has the mean of its parts."""

    of: str
    title: str


class TableRecord(Record):
    """One task on one dataset at one site."""

    name: str
    task: str
    dataset: str
    site: str
    options: dict[str, Any]
    model: dict[str, Any]
    backbone: BackboneRecord | None = None
    train: dict[str, Any]
    selection_rule: str
    columns: list[Column]
    references: dict[str, str]
    """A description of each row that is not a method."""
    validation_rows: dict[str, NonNegativeInt]
    test_rows: dict[str, NonNegativeInt]
    """By group. Both are empty if the table's data was never loaded."""
    facts: dict[str, float]
    classes: list[str] = []
    folds: NonNegativeInt = 0
    """The number of seeds whose validation rows make up all the training rows."""
    left_out: dict[str, str] = {}
    """Columns that the task kept from the model, each with the reason."""
    seeds_per_stack: int = 0
    part: PartRecord | None = None
    source: str = ""
    target: str = ""
    """The domains that are trained and tested on, if they differ."""
    report: ReportRecord | None = None
    """None if the task had no report, so that the defaults served."""
    cells: list[CellRecord]


class FileRecord(Record):
    path: str
    sha256: str
    description: str
    """Which copy this is: the publisher's, the bundled one, or another that is accepted."""


class DatasetRecord(Record):
    credit: str
    fingerprint: str
    files: list[FileRecord]
    design_effect: Annotated[float, Field(ge=1)] = 1.0
    """How many test rows are worth one independent row, if an entity's rows are all alike."""
    left_out: dict[str, str] = {}
    """For each column of the data that is no input, the reason."""
    notes: list[str] = []
    """Sentences on how the data was used, such as how its rows were grouped for splitting."""


class Manifest(Record):
    format: int = FORMAT_VERSION
    name: str
    seed: NonNegativeInt = 0
    seeds: PositiveInt
    trials: NonNegativeInt
    spec: dict[str, Any]
    tables: list[TableRecord]
    datasets: dict[str, DatasetRecord]
    packages: dict[str, str]
    plugins: dict[str, str]
    """Package and version for each `method:NAME`, `task:NAME` and `dataset:NAME`."""
    device: str
    precision: str
    """Of the wide layers in training. Each table's `train` has its own."""
    trials_per_stack: int
