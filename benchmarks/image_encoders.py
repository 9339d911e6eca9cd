"""Test AUROC of every image encoder with each compatible detector.

OCCL needs labelled defects, so ten move from its test set to its training set.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd

from image_sets import auroc, test_pictures, with_defects
from oddmill.dataset.ingestion import ingest_in_memory
from oddmill.inference.blob import Blob, make_blob_batch
from oddmill.modalities.files.config_inference import infer_file_config
from oddmill.modalities.files.source import FileSource
from oddmill.modality import get_modality
from oddmill.training.candidates import Candidate
from oddmill.training.model_search import ModelSearch, single_threaded_training

ENCODERS = ("backbone", "backbone-shallow", "rotation", "infonce", "autoencoder", "pixels")
DETECTORS = ("patch-memory", "patch-mahalanobis", "knn", "gmm")


def measure_candidates(
    train_directory: Path, test_paths: list[Path], encoders: tuple[str, ...], cache_directory: Path
) -> dict:
    settings = infer_file_config(train_directory, {"data": {}}, [])
    table = FileSource(
        train_directory, settings.data_schema, cache_directory=cache_directory
    ).read_manifest(train_directory.name)
    search = ModelSearch(ingest_in_memory(table, settings.data_schema, 0), settings)
    trainer = search.create_trainer(search.split_plan.final_train_indices)
    blobs = [Blob.from_path(path.name, path, cache=cache_directory) for path in test_paths]
    test_inputs = trainer.build_inputs(make_blob_batch(blobs, settings.data_schema))
    candidates = {(e, d): search.get_candidate(f"{e}+{d}") for e in encoders for d in DETECTORS}
    if "backbone" in encoders:
        for name, online in (("the default", True), ("the default with no download", False)):
            candidates[name, "unmodified"] = Candidate(
                name, get_modality("images").get_default_candidates(0, online).default_members
            )
    with single_threaded_training():
        return {
            key: auroc(test_paths, trainer.make_scoring_function(c)(test_inputs))
            for key, c in candidates.items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", type=Path, nargs="+")
    for directory in parser.parse_args().directories:
        with tempfile.TemporaryDirectory() as temporary_directory:
            labelled_directory = Path(temporary_directory, "labelled")
            cache_directory = Path(temporary_directory, "cache")
            aurocs = measure_candidates(
                directory / "train", test_pictures(directory), ENCODERS, cache_directory
            )
            remaining_images = with_defects(directory, labelled_directory, 10, "defect")
            aurocs |= measure_candidates(
                labelled_directory, remaining_images, ("occl",), cache_directory
            )
        table = pd.Series(aurocs).unstack(sort=False).round(1).fillna("")
        print(f"{directory.name}\n{table.to_string()}\n", flush=True)


if __name__ == "__main__":
    main()
