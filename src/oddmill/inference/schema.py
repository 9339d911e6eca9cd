"""The columns of a table, their types and their roles."""

from functools import cached_property
from typing import Literal

from pydantic import Field, field_validator

from oddmill.base_model import FrozenModel, omit_if_default
from oddmill.io.parse_options import ParseOptions
from oddmill.modality import DEFAULT_MODALITY, ModalityTraits, get_modality

type ColumnType = Literal["number", "category", "boolean", "timestamp"]


MAX_CHANNELS = 64

# The columns of a manifest of images or clips.
PATH_COLUMN = "path"
SHA256_COLUMN = "sha256"
FRAME_COLUMN = "frame"
LABEL_COLUMN = "label"
IMAGE_METADATA_COLUMNS = ("width", "height", "brightness", "contrast")


class ImageOptions(FrozenModel):
    """How images are decoded."""

    size: int = Field(
        default=224,
        ge=64,
        le=1_024,
        description="The side of the backbone's square input, in pixels.",
    )
    channels: int = Field(
        default=3,
        ge=2,
        le=MAX_CHANNELS,
        description="The channel count. `init` proposes another where the images need it.",
    )
    range: tuple[float, float] | None = Field(
        default=None,
        description="The black and white levels of images of over 8 bits. By default the full"
        " range.",
    )

    @field_validator("range")
    @classmethod
    def _check_range(cls, bounds: tuple[float, float] | None) -> tuple[float, float] | None:
        if bounds and not bounds[0] < bounds[1]:
            raise ValueError(f"the black level must be below the white level, got {list(bounds)}")
        return bounds


class Schema(FrozenModel):
    """The feature columns in order, and the columns that have another role.

    The feature of an image is the SHA-256 of its file, and a video frame also has its number. The
    series and time of a sequence are features that every row needs but no estimator receives.
    `spelling` contains the parse options, and `imaging` the image options.
    """

    features: dict[str, ColumnType]
    id: str | None = None
    group: str | None = None
    time: str | None = None
    label: str | None = None
    normal: str | None = None
    spelling: ParseOptions = ParseOptions()
    series: str | None = omit_if_default(None)
    per: str | None = omit_if_default(None)
    modality: str = omit_if_default(DEFAULT_MODALITY, "medium")
    imaging: ImageOptions = omit_if_default(ImageOptions())

    @property
    def traits(self) -> ModalityTraits:
        return get_modality(self.modality).traits

    @cached_property
    def model_input_schema(self) -> Schema:
        """The features that estimators receive."""
        if not self.traits.is_ordered:
            return self
        features = {
            name: column_type
            for name, column_type in self.features.items()
            if name not in (self.time, self.series)
        }
        return Schema(features=features)

    @cached_property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(self.features)

    @cached_property
    def numeric_columns(self) -> tuple[str, ...]:
        return tuple(name for name, column_type in self.features.items() if column_type == "number")

    @cached_property
    def categorical_columns(self) -> tuple[str, ...]:
        return tuple(
            name for name, column_type in self.features.items() if column_type == "category"
        )

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The names of all columns that are read, without duplicates."""
        names = (self.id, self.group, self.per, self.time, *self.features, self.label)
        return tuple(dict.fromkeys(name for name in names if name))
