"""Pretrained backbones from the Hugging Face Hub, on public image data sets."""

import pytest

import oddmill
from image_sets import auroc, with_defects
from image_sets import test_pictures as list_test_images
from support import get_real_data_path
from support.images import make_plate_image, write_plate_images

pytestmark = pytest.mark.long


@pytest.mark.realdata
def test_default_backbone_on_magnetic_tiles():
    directory = get_real_data_path("tiles")
    scorer = oddmill.fit(directory / "train")
    images = list_test_images(directory)
    assert len(scorer.manifest.backbone.revision) == 40
    assert auroc(images, scorer.score(images)["score"]) >= 90


@pytest.mark.realdata
def test_bottles_with_five_defective_images_in_training(tmp_path):
    images = with_defects(get_real_data_path("bottle"), tmp_path, 5, "good")
    assert auroc(images, oddmill.fit(tmp_path).score(images)["score"]) >= 98


def test_convolutional_backbone(tmp_path):
    scorer = oddmill.fit(
        write_plate_images(tmp_path, range(30)), images={"backbone": "microsoft/resnet-50"}
    )
    assert scorer.manifest.backbone.name == "microsoft/resnet-50"
    scores = scorer.score([make_plate_image(98), make_plate_image(99, hole=True)])
    assert scores["is_anomaly"].tolist() == [False, True]
