"""Lookup, export and caching of the pretrained backbone."""

import json
import shutil
from unittest.mock import Mock

import pytest

import oddmill
from oddmill.errors import BackboneUnavailableError, SettingsError
from oddmill.modalities.image import backbone as backbone_module
from oddmill.modalities.image import backbone_export
from oddmill.modalities.image.backbone import inspect_backbone
from oddmill.modalities.image.backbone_export import export_backbone
from support import ProjectFixture, find_free_port, flip_byte, raises_code, run_command
from support.images import make_plate_image, write_plate_images


def test_export_rejects_a_checkpoint_with_missing_weights(backbone, tmp_path):
    directory = shutil.copytree(backbone, tmp_path / "deeper")
    config = json.loads((directory / "config.json").read_text())
    del config["stage_names"], config["out_features"], config["out_indices"]
    (directory / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 5}))
    with raises_code(
        "invalid_backbone", "images.backbone", "encoder.layer.4", error_class=SettingsError
    ):
        export_backbone(inspect_backbone("deeper", None, directory), 112)


def test_missing_backbone_is_an_error_without_fallback(tmp_path):
    directory = write_plate_images(tmp_path / "in", range(20))
    with raises_code("unknown_backbone", "./models/gone", error_class=SettingsError):
        oddmill.fit(directory, images={"backbone": "./models/gone"})
    with raises_code("invalid_backbone", "config.json", error_class=SettingsError):
        oddmill.fit(directory, images={"backbone": str(directory)})


def test_graph_is_cached_and_an_altered_entry_is_rebuilt(backbone, tmp_path, monkeypatch):
    build_graph = Mock(return_value=b"first line\nsecond line")
    monkeypatch.setattr(backbone_export, "_build_graph", build_graph)
    monkeypatch.setattr(backbone_export.platformdirs, "user_cache_path", lambda name: tmp_path)
    files = inspect_backbone("tiny", None, backbone)
    for _ in range(2):
        assert export_backbone(files, 112) == build_graph.return_value
    assert build_graph.call_count == 1
    [entry] = (tmp_path / "backbones").iterdir()
    flip_byte(entry, -1)
    assert export_backbone(files, 112) == build_graph.return_value
    assert build_graph.call_count == 2


@pytest.mark.parametrize(("retry_seconds", "expected_attempts"), [(600, 1), (-1, 2)])
def test_failed_download_is_retried_only_after_a_delay(
    retry_seconds, expected_attempts, monkeypatch
):
    fetch = Mock(side_effect=BackboneUnavailableError("owner/model", code="download_failed"))
    monkeypatch.setattr(backbone_module, "_fetch_from_hub", fetch)
    monkeypatch.setattr(backbone_module, "_download_failures", {})
    monkeypatch.setattr(backbone_module, "_RETRY_SECONDS", retry_seconds)
    for _ in range(2):
        with raises_code("download_failed", "owner/model", error_class=BackboneUnavailableError):
            backbone_module._get_hub_backbone("owner/model", None)
    assert fetch.call_count == expected_attempts


@pytest.mark.long
def test_run_without_network_trains_local_encoders_and_reports_why(tmp_path):
    fixture = ProjectFixture(tmp_path / "project")
    write_plate_images(fixture.source_directory, range(24))
    run_command("init", fixture.root, "--data", fixture.source_directory)
    encoder_config = {name: {"steps": 4} for name in ("rotation", "infonce", "autoencoder")}
    detector_config = {
        name: {"max_patches": 1_024} for name in ("patch-memory", "patch-mahalanobis")
    }
    fixture.update_settings(training={"methods": encoder_config | detector_config, "budget": 0.1})
    offline_environment = {
        "HF_ENDPOINT": f"http://127.0.0.1:{find_free_port()}",
        "HF_HOME": str(tmp_path),
    }
    output = fixture.run_cli("run", **offline_environment).stdout
    assert "facebook/dinov2-small" in output
    assert oddmill.load(fixture.root).manifest.backbone is None
    assert all(f"  {name}: held-out loss" in output for name in encoder_config)
    assert "facebook/dinov2-small" in fixture.run_cli("lineage").stdout
    assert oddmill.load(fixture.root).score(make_plate_image(99, hole=True))["is_anomaly"].all()
