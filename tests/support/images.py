"""Synthetic images with known defects, and a small backbone that needs no download."""

from io import BytesIO

import numpy as np
from PIL import Image, ImageDraw

HOLE_POSITION = (0.75, 0.3)


def make_plate_image(seed, hole=False):
    """Draw a brushed plate of random size. Its `hole` is at the relative `HOLE_POSITION`."""
    rng = np.random.default_rng(seed)
    width = rng.integers(150, 200)
    height = rng.integers(80, 110)
    grain = (
        120 + rng.normal(0, 5) + rng.normal(0, 6, (1, width)) + rng.normal(0, 2, (height, width))
    )
    image = Image.fromarray(grain.clip(0, 255).astype(np.uint8)).convert("RGB")
    if hole:
        ImageDraw.Draw(image).circle(
            tuple(np.multiply(HOLE_POSITION, image.size)), 8, (150, 10, 10)
        )
    return image


def write_plate_images(directory, seeds, masks=None):
    """With the directory `masks`, the plates have holes, and their masks are written there."""
    for path in filter(None, (directory, masks)):
        path.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        image = make_plate_image(seed, hole=bool(masks))
        image.save(directory / f"{seed}.png")
        if masks:
            image.getchannel("G").point(lambda v: 255 * (v < 20)).save(masks / f"{seed}_mask.png")
    return directory


def encode_image_bytes(image, form="PNG", **options):
    image.save(file := BytesIO(), form, **options)
    return file.getvalue()


def save_tiny_backbone(directory):
    """DINOv2's architecture with random weights."""
    import torch
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
    Dinov2Model(Dinov2Config(**sizes, image_size=224, patch_size=14)).save_pretrained(directory)
