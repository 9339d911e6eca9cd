"""The tags that tell a trainer how to connect and fit an estimator."""

from typing import ClassVar, Literal

from sklearn.base import BaseEstimator

type InputType = Literal["embeddings", "patches", "input"]


class TaggedEstimator(BaseEstimator):
    """The base class of every encoder and detector. A subclass overrides the tags that differ.

    Attributes:
        input_type: What a detector takes: an encoder's embeddings or patches, or the model input.
        input_name: The model input that an encoder reads. Without one, it reads the embeddings of
            the modality's default encoder.
        requires_encoder: The name of the encoder that a detector's `fit` receives as `encoder`.
        needs_labels: Whether `fit` fails without labelled anomalies.
        is_trainable: Whether it has a `fit` method.
        is_pretrained: Whether the pretrain stage fits it. It then has `load_weights`.
        accepts_lazy_input: Whether `fit` slices `X` before reading it, which bounds the memory.
        max_training_rows: The most rows of each class that `fit` receives, if limited.
        has_anomaly_map: Whether a fitted detector has the module `map_`.
    """

    input_type: ClassVar[InputType] = "embeddings"
    input_name: ClassVar[str | None] = None
    requires_encoder: ClassVar[str | None] = None
    needs_labels: ClassVar[bool] = False
    is_trainable: ClassVar[bool] = True
    is_pretrained: ClassVar[bool] = False
    accepts_lazy_input: ClassVar[bool] = False
    max_training_rows: ClassVar[int | None] = None
    has_anomaly_map: ClassVar[bool] = False
