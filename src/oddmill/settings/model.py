"""The keys of `oddmill.yaml`, and the schema that they imply."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, field_validator, model_validator

from oddmill.base_model import FrozenModel
from oddmill.inference.schema import (
    LABEL_COLUMN,
    PATH_COLUMN,
    SHA256_COLUMN,
    ColumnType,
    ImageOptions,
    Schema,
)
from oddmill.io.columns import normalize_column_name
from oddmill.io.directories import NORMAL_LABEL
from oddmill.io.parse_options import ParseOptions
from oddmill.modality import DEFAULT_MODALITY, ORDERED_MODALITY, Modality, get_modality
from oddmill.settings.services import ServiceSettings

COLUMN_ROLES = ("label", "id", "group", "time", "series", "per")
_TIME_COLUMN_TYPES = ("timestamp", "number")


class DataSettings(ParseOptions):
    """The section `data`: the source, the roles of columns and the parse options."""

    source: str = Field(
        default="",
        description="A file, directory or SQLAlchemy URL. A relative path starts at the project.",
    )
    query: str | None = Field(
        default=None, description="The SQL query, if the source is a database."
    )
    label: str | None = Field(default=None, description="The label column.")
    normal: str | None = Field(
        default=None, description="The label of a normal row. By default 0 or false."
    )
    id: str | None = Field(
        default=None,
        description="The column that identifies a row. Rows with one id stay in one split.",
    )
    unique_ids: bool | None = Field(
        default=None,
        description="Whether a later table row replaces the earlier one with its id. Set by"
        " `init`.",
    )
    group: str | None = Field(
        default=None, description="Rows with the same value in this column stay in one split."
    )
    time: str | None = Field(default=None, description="The column with the time of each row.")
    series: str | None = Field(
        default=None, description="The column that identifies the series of an ordered row."
    )
    per: str | None = Field(
        default=None, description="Each value of this column gets a separate detector."
    )
    ordered: bool = Field(default=False, description="Whether the rows are a time series.")
    holds: str | None = Field(
        default=None,
        description="`images`, `video` or a plug-in's modality, if the source is not tabular.",
    )
    paths: str | None = Field(
        default=None, description="The column of file paths, if a table lists the images or clips."
    )

    @field_validator("missing", mode="before")
    @classmethod
    def _wrap_single_code(cls, codes: Any) -> Any:
        return [codes] if isinstance(codes, str | int | float) else codes


class ImageSettings(ImageOptions):
    """The section `images`: the backbone and the decoding options."""

    backbone: str = Field(
        default="facebook/dinov2-small", description="A Hugging Face model, a directory or `none`."
    )
    revision: str | None = Field(
        default=None, description="The backbone's revision. By default the cached one."
    )


class VideoSettings(FrozenModel):
    """The section `video`."""

    scenes: bool = Field(
        default=False,
        description="Also train the scene models, for `track`, `what-if` and `what-was`.",
    )
    scene_frames: int = Field(
        default=4_000,
        ge=100,
        le=20_000,
        description="The maximum frame count to train the scene models on.",
    )
    scene_steps: int = Field(
        default=400, ge=10, le=20_000, description="The training steps of the scene models."
    )
    adaptive: bool = Field(
        default=False,
        description="Use full resolution and rate only where the scorer is uncertain.",
    )


class ValidationSettings(FrozenModel):
    """The section `validation`: the limits for accepting a batch."""

    max_quarantined: float = Field(
        default=0.05,
        ge=0,
        lt=1,
        description="A batch with a larger fraction of quarantined rows is invalid.",
    )
    incident_rate: float = Field(
        default=0.1,
        gt=0,
        le=1,
        description="A batch is held if the champion flags more than this fraction and five"
        " times its usual rate, or if this fraction is a new dense cluster. 1"
        " disables screening.",
    )
    alarm_factor: float = Field(
        default=2,
        ge=1,
        description="A batch is held if a minority of its rows raises the alarm rate above this"
        " multiple of the usual rate.",
    )


class TrainingSettings(FrozenModel):
    """The section `training`: the candidates and the budget of model selection."""

    budget: float = Field(
        default=10,
        gt=0,
        le=86_400,
        description="Estimated seconds of training. A larger budget tries more candidates.",
    )
    max_rows: int = Field(
        default=50_000,
        ge=100,
        description="The maximum count of training rows, images or frames, and of known anomalies.",
    )
    candidates: list[str] = Field(
        default=[],
        description="If set, exactly these candidates compete, regardless of the budget.",
    )
    methods: dict[str, dict[str, Any]] = Field(
        default={}, description="Parameters by method, such as `{knn: {k: 10}}`."
    )
    hide_types: bool = Field(
        default=False,
        description="Also evaluate each anomaly type with that type left out of training.",
    )
    drop_clusters: bool = Field(
        default=True,
        description="For tables, exclude from training a clearly separate cluster of under 1%"
        " of the rows that breaks a relation between columns. Disable it if such a"
        " cluster is normal.",
    )


class GateSettings(FrozenModel):
    """The section `gate`: the conditions for promoting a challenger."""

    margin: float = Field(
        default=0.02, ge=0, le=0.5, description="The loss of AUROC that still counts as no worse."
    )
    confidence: float = Field(
        default=0.95, ge=0.5, le=0.999, description="The confidence level of each one-sided bound."
    )
    min_rows: int = Field(default=30, ge=5, description="The minimum row count for a comparison.")
    min_anomalies: int = Field(
        default=10, ge=2, description="The minimum count of known anomalies for labels to decide."
    )
    false_alarm_factor: float = Field(
        default=3,
        ge=1,
        description="The multiple of `false_alarm_rate` above which a challenger is rejected,"
        " on known normal rows, and a champion is reported.",
    )
    max_drift: float = Field(
        default=1.5,
        gt=0,
        le=1e6,
        description="How many standard deviations a table's column may move from the data of"
        " the last approved version.",
    )
    max_drift_alarm_rate: float = Field(
        default=0.2,
        gt=0,
        le=1,
        description="The maximum fraction of the newest rows that the last approved version may"
        " flag.",
    )
    require_approval: bool = Field(
        default=False, description="A second person must approve each promotion."
    )
    approvers: list[str] = Field(
        default=[],
        description="Fingerprints of the keys that may approve. If empty, any other key may.",
    )


class SegmentSettings(FrozenModel):
    """The section `per`: which segments get a separate model."""

    min_rows: int = Field(
        default=500, ge=30, description="The minimum row count for a separate detector."
    )
    max_models: int = Field(
        default=1_000, ge=1, le=1_000, description="The maximum count of separate detectors."
    )


class RetentionSettings(FrozenModel):
    """The section `retention`: how many versions are retained."""

    keep_versions: int | None = Field(
        default=None,
        ge=1,
        description="Retire all but this many of the newest versions. By default all are retained.",
    )


class WindowSettings(FrozenModel):
    """The section `window`: how much recent data is trained on."""

    batches: int | None = Field(
        default=None,
        ge=1,
        description="Train on only this many of the newest batches. By default on all.",
    )
    days: float | None = Field(
        default=None,
        gt=0,
        le=36_500,
        description="Train on only this many of the latest days of `data.time`. By default on all.",
    )


class PredictionLogSettings(FrozenModel):
    """The section `predictions`: what the prediction log stores, and for how long."""

    inputs: Literal["values", "digests"] = Field(
        default="values",
        description="`values` or `digests`: what the prediction log stores of each row.",
    )
    keep_days: int = Field(
        default=30, ge=1, le=36_500, description="How many days each daily log is retained."
    )
    shadow: bool = Field(default=True, description="A held challenger also scores each logged row.")
    files_mb: int = Field(
        default=2_000,
        ge=0,
        description="The daily limit on copies of scored images and clips, in MB. The second"
        " half is reserved for alarms.",
    )


class MonitorSettings(FrozenModel):
    """The section `monitor`: the window and the thresholds of drift monitoring."""

    hours: float = Field(
        default=24, gt=0, description="The maximum age of the predictions that a check reads."
    )
    min_rows: int = Field(
        default=100, ge=10, description="With fewer predictions, no alert is raised."
    )
    max_rows: int = Field(
        default=20_000, ge=100, description="The maximum count of predictions that a check reads."
    )
    min_drift: float = Field(
        default=0.1,
        gt=0,
        le=1,
        description="The minimum distance, from 0 to 1, that counts as drift.",
    )
    alarm_factor: float = Field(
        default=3,
        ge=1,
        description="The multiple of `false_alarm_rate` that the alarm rate may reach.",
    )
    retrain: bool = Field(default=False, description="Retrain on an alert.")


class Settings(FrozenModel):
    """The content of `oddmill.yaml`."""

    name: str = Field(
        default="scorer",
        pattern=r"^[\w][\w.-]{0,99}$",
        description="The model name in MLflow: up to 100 letters, digits, `_`, `.` and `-`."
        " `init` uses the directory's name. It is fixed once a version exists.",
    )
    seed: int = Field(default=0, ge=0, lt=2**31, description="The random seed of training.")
    false_alarm_rate: float = Field(
        default=0.01,
        gt=0,
        le=0.5,
        description="The fraction of normal rows to flag. A change registers a new version"
        " without training. With n calibration rows, the minimum is 1/(n+1).",
    )
    assume_clean: bool = Field(
        default=False,
        description="Train and calibrate on every unlabelled row. If they are all normal,"
        " `false_alarm_rate` is then a guarantee.",
    )
    data: DataSettings = DataSettings()
    columns: dict[str, ColumnType | Literal["ignore"]] = Field(
        default={},
        description="`number`, `category`, `boolean`, `timestamp` or `ignore` for each column."
        " Set by `init`.",
    )
    images: ImageSettings = ImageSettings()
    video: VideoSettings = VideoSettings()
    validation: ValidationSettings = ValidationSettings()
    training: TrainingSettings = TrainingSettings()
    gate: GateSettings = GateSettings()
    per: SegmentSettings = SegmentSettings()
    retention: RetentionSettings = RetentionSettings()
    window: WindowSettings = WindowSettings()
    predictions: PredictionLogSettings = PredictionLogSettings()
    monitor: MonitorSettings = MonitorSettings()
    services: ServiceSettings = ServiceSettings()
    notify: list[str] = Field(
        default=[], description="Prefect notification blocks, as `TYPE/NAME`."
    )
    retry_seconds: list[NonNegativeFloat] = Field(
        default=[10, 60, 300],
        max_length=50,
        description="The delays before a scheduled run retries an unavailable source or service.",
    )

    @model_validator(mode="before")
    @classmethod
    def _apply_modality_defaults(cls, config: Any) -> Any:
        data = config.get("data") if isinstance(config, dict) else None
        modality_name = data.get("holds") if isinstance(data, dict) else None
        traits = get_modality(str(modality_name or DEFAULT_MODALITY)).traits
        for section, defaults in traits.config_defaults.items():
            if isinstance(config.get(section, {}), dict):
                config = config | {section: {**defaults, **config.get(section, {})}}
        return config

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        schema = self.data_schema
        if (
            schema.traits.is_ordered
            and schema.features.get(schema.time or "") not in _TIME_COLUMN_TYPES
        ):
            raise ValueError("data.ordered needs data.time to name a timestamp or number column")
        if not schema.model_input_schema.features:
            raise ValueError("columns: no feature column is left to train on")
        if self.window.days and schema.features.get(schema.time or "") != "timestamp":
            raise ValueError("window.days needs data.time to name a timestamp column")
        return self

    @property
    def modality(self) -> Modality:
        """The modality that `data.holds` and `data.ordered` select."""
        data = self.data
        return get_modality(data.holds or (ORDERED_MODALITY if data.ordered else DEFAULT_MODALITY))

    @property
    def data_schema(self) -> Schema:
        """The schema of the data. The label, id and group are never features, even in `columns`."""
        data = self.data
        column_by_normalized_name = {normalize_column_name(name): name for name in self.columns}
        parse_options = ParseOptions(**data.model_dump(include=set(ParseOptions.model_fields)))
        traits = self.modality.traits
        if traits.is_file_backed:
            return Schema(
                features={
                    SHA256_COLUMN: "category",
                    **dict.fromkeys(traits.position_columns, "number"),
                },
                id=PATH_COLUMN,
                group=data.group,
                per=data.per,
                label=data.label if data.paths else LABEL_COLUMN,
                normal=data.normal if data.paths else NORMAL_LABEL,
                spelling=parse_options,
                modality=self.modality.name,
                imaging=ImageOptions(
                    **self.images.model_dump(include=set(ImageOptions.model_fields))
                ),
            )
        roles: dict[str, Any] = {
            role: name
            if name in self.columns
            else column_by_normalized_name.get(normalize_column_name(name), name)
            for role in COLUMN_ROLES
            if (name := getattr(data, role))
        }
        if data.ordered and data.per:
            # Rows of different segments must not form one series.
            roles.setdefault("series", roles["per"])
        # In unordered rows, a numeric time feature would make every later row an anomaly.
        is_time_cyclic = not data.ordered and self.columns.get(roles.get("time", "")) != "number"
        excluded = [name for role, name in roles.items() if not (role == "time" and is_time_cyclic)]
        features: dict[str, Any] = {
            name: column_type
            for name, column_type in self.columns.items()
            if column_type != "ignore" and name not in excluded
        }
        if data.ordered:
            features |= {roles["series"]: "category"} if "series" in roles else {}
            if self.columns.get(roles.get("time", "")) in _TIME_COLUMN_TYPES:
                features[roles["time"]] = self.columns[roles["time"]]
        return Schema(
            features=features,
            modality=self.modality.name,
            spelling=parse_options,
            normal=data.normal,
            **roles,
        )
