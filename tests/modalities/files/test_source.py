"""Listing, labelling and inspection of file-backed sources."""

from dataclasses import replace
from unittest.mock import Mock

import pandas as pd
from PIL import Image

from oddmill.dataset.ingestion import ingest_in_memory
from oddmill.dataset.rows import SPLIT, Split, get_anomaly_types, parse_typed_rows
from oddmill.errors import SettingsError
from oddmill.io.directories import list_sample_files
from oddmill.modalities.files import manifest
from oddmill.modalities.files.config_inference import infer_file_config
from oddmill.modalities.files.source import FileSource
from oddmill.modalities.image.files import IMAGE_SUFFIXES
from support import raises_code
from support.images import make_plate_image, write_plate_images


def read_source(path, **data):
    settings = infer_file_config(path, {"data": data}, [])
    table = FileSource(path, settings.data_schema, settings.data.paths).read_manifest(path.name)
    return settings, table


def test_masks_and_unrelated_files_are_not_samples(tmp_path):
    write_plate_images(tmp_path / "train/good", range(3))
    write_plate_images(tmp_path / "test/good", [3])
    write_plate_images(tmp_path / "test/hole", [4], tmp_path / "Ground_Truth/hole")
    write_plate_images(tmp_path / "test/hole", [5], tmp_path / "test/hole")
    make_plate_image(6, hole=True).save(tmp_path / "test/hole/6.JPG")
    Image.new("L", (50, 50)).save(tmp_path / "test/hole/6.png")
    make_plate_image(7).save(tmp_path / "train/good/man_with_mask.png")
    make_plate_image(8).save(tmp_path / "train/good/_DSC0008.jpg")
    for name in ("Thumbs.db", "._0.png", "readme.txt", "sizes.csv", "__MACOSX/0.png"):
        (tmp_path / "train" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "train" / name).write_text("a,b")
    settings, table = read_source(tmp_path, holds="images")
    rows = ingest_in_memory(table, settings.data_schema, 0)
    names = rows["path"].str.rpartition("/")[2]
    assert dict(zip(names, get_anomaly_types(rows, settings.data_schema), strict=True)) == {
        **dict.fromkeys(["0.png", "1.png", "2.png", "man_with_mask.png", "_DSC0008.jpg"]),
        "3.png": "",
        **dict.fromkeys(["4.png", "5.png", "6.JPG"], "hole"),
    }
    assert (rows[SPLIT] == Split.GATE).tolist() == rows["path"].str.startswith("test").tolist()


def test_directory_names_are_labels_only_next_to_a_normal_directory(tmp_path):
    for directory in ("monday", "line/OK", "line/Scratched", "line/unsorted"):
        write_plate_images(tmp_path / directory, [0])
    labels = {file.name[:-6]: file.label for file in list_sample_files(tmp_path, IMAGE_SUFFIXES)}
    assert labels == {
        "monday": None,
        "line/OK": "good",
        "line/Scratched": "scratched",
        "line/unsorted": None,
    }


def test_table_of_paths_provides_labels_and_reports_missing_files(tmp_path):
    write_plate_images(tmp_path / "all", range(3))
    listing = pd.DataFrame(
        {"File": [f"all/{n}.png" for n in range(4)], "Label": ["OK", "dent", "", ""]}
    )
    listing.to_csv(tmp_path / "list.csv", sep=";", index=False)
    settings, table = read_source(tmp_path / "list.csv")
    assert list(table.malformed) == [5]
    assert "all/3.png" in table.malformed[5]
    rows = parse_typed_rows(table, settings.data_schema)
    assert get_anomaly_types(rows, settings.data_schema).tolist() == ["", "dent", None, None]

    split = listing.assign(Split=["train", "Test", "val", "train"])
    split.insert(0, "mask", "all/0.png")
    split.to_csv(tmp_path / "list.csv", index=False)
    settings, table = read_source(tmp_path / "list.csv")
    splits = ingest_in_memory(replace(table, malformed={}), settings.data_schema, 0)[SPLIT]
    assert settings.data.paths == "File"
    assert (splits == Split.GATE).tolist() == [False, True, True, False]

    listing.assign(weight=[1.5, 2.5, 1.7, 2.0]).to_csv(tmp_path / "list.csv", index=False)
    assert infer_file_config(tmp_path / "list.csv", {"data": {}}, []) is None
    assert read_source(tmp_path / "list.csv", paths="file")[0].data.paths == "File"


def test_few_images_among_tables_are_not_an_image_source(tmp_path):
    write_plate_images(tmp_path, range(3))
    with raises_code("inapplicable_setting", "data.label", error_class=SettingsError):
        read_source(tmp_path, label="kind")
    (tmp_path / "night.csv").write_text("a,b\n1,2\n")
    assert infer_file_config(tmp_path, {"data": {}}, []) is None


def test_metadata_is_cached_and_a_corrupt_cache_is_rebuilt(tmp_path, monkeypatch):
    directory = write_plate_images(tmp_path / "in", range(3))
    settings, expected = read_source(directory)
    read_file_metadata = Mock(wraps=manifest.read_file_metadata)
    monkeypatch.setattr(manifest, "read_file_metadata", read_file_metadata)

    def count_opened_files():
        read_file_metadata.reset_mock()
        source = FileSource(directory, settings.data_schema, cache_directory=tmp_path / "cache")
        pd.testing.assert_frame_equal(source.read_manifest("in").frame, expected.frame)
        return len(read_file_metadata.call_args_list)

    assert count_opened_files() == 3
    assert count_opened_files() == 0
    [entry] = (tmp_path / "cache").glob("files-*.json")
    entry.write_bytes(entry.read_bytes()[:-5])
    assert count_opened_files() == 3
    assert count_opened_files() == 0
