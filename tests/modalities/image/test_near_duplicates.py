"""Assignment of near-duplicate images to splits."""

import shutil

import numpy as np
import pandas as pd
from PIL import Image

from oddmill.dataset.ingestion import ingest_in_memory, store_new_rows
from oddmill.dataset.rows import SPLIT, SPLIT_KEY, parse_typed_rows
from oddmill.dataset.staging import StagingArea
from oddmill.dataset.store import PartitionStore
from oddmill.modalities.files.config_inference import infer_file_config
from oddmill.modalities.files.source import FileSource
from support.images import make_plate_image, write_plate_images


def read_source(path, **data):
    settings = infer_file_config(path, {"data": data}, [])
    table = FileSource(path, settings.data_schema, settings.data.paths).read_manifest(path.name)
    return settings, table


def test_near_duplicates_share_a_split_across_batches(tmp_path):
    directory = write_plate_images(tmp_path / "in", range(40))
    store = PartitionStore(tmp_path / "store")

    def ingest_directory(previous_batches):
        settings, table = read_source(directory)
        staging = StagingArea(settings.data_schema)
        staging.add_table(table.name, [parse_typed_rows(table, settings.data_schema)])
        return store_new_rows(store, staging, previous_batches)[0]

    first = ingest_directory([])
    for seed in range(20):
        shutil.copyfile(directory / f"{seed}.png", directory / f"{seed}.copy.png")
        make_plate_image(seed + 20).resize((300, 170)).save(
            directory / f"{seed + 20}.jpg", quality=85
        )
    batches = ingest_directory(first)
    rows = pd.concat([store.read_batch(batch) for batch in batches])
    originals = rows.groupby(rows["path"].str.partition(".")[0])
    assert (len(rows), rows[SPLIT_KEY].nunique()) == (80, 40)
    assert (originals[SPLIT_KEY].nunique() == 1).all()
    assert (originals[SPLIT].nunique() == 1).all()
    assert [archive.rows for archive in batches[1].parts[0].packs] == [40, 20]


def test_images_from_a_fixed_camera_are_not_near_duplicates(tmp_path):
    scene = np.float32(make_plate_image(0))
    rng = np.random.default_rng(0)
    for index in range(40):
        Image.fromarray(np.uint8(scene + rng.normal(0, 2, scene.shape))).save(
            tmp_path / f"{index}.png"
        )
    settings, table = read_source(tmp_path)
    assert ingest_in_memory(table, settings.data_schema, 0)[SPLIT_KEY].nunique() == 40
