"""Decoding of image files."""

from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from oddmill.errors import DataError
from oddmill.inference.schema import ImageOptions
from oddmill.modalities.files.config_inference import infer_file_config
from oddmill.modalities.image import decoding
from oddmill.modalities.image.decoding import decode_image
from support import raises_code
from support.images import encode_image_bytes, make_plate_image


def decode_pixels(content, **options):
    return decode_image(BytesIO(content)).to_array(ImageOptions(**options)).astype(int)


def encode_npy(array):
    buffer = BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def encode_with_orientation(image, orientation, transposition):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode_image_bytes(image.transpose(transposition), exif=exif)


ENCODERS = {
    "grey": lambda image: encode_image_bytes(image.convert("L")),
    "RGBA": lambda image: encode_image_bytes(image.convert("RGBA")),
    "palette": lambda image: encode_image_bytes(image.quantize(method=Image.Quantize.MEDIANCUT)),
    "CMYK": lambda image: encode_image_bytes(image.convert("CMYK"), "TIFF"),
    "16 bits": lambda image: encode_image_bytes(
        Image.fromarray(np.uint16(image.convert("L")) * 257)
    ),
    "floats": lambda image: encode_image_bytes(
        Image.fromarray(np.float32(image.convert("L")) / 255), "TIFF"
    ),
    "EXIF quarter turn": lambda image: encode_with_orientation(image, 6, Image.Transpose.ROTATE_90),
    "EXIF half turn": lambda image: encode_with_orientation(image, 3, Image.Transpose.ROTATE_180),
    "array": lambda image: encode_npy(np.asarray(image)),
}


@pytest.mark.parametrize("encoding", ENCODERS)
def test_pixels_are_independent_of_the_encoding(encoding):
    image = make_plate_image(0)
    content = ENCODERS[encoding](image)
    assert np.abs(decode_pixels(content) - decode_pixels(encode_image_bytes(image))).max() <= 1
    assert decode_image(BytesIO(content))[1:3] == image.size


def test_tiff_pages_are_channels():
    pages = [Image.new("L", (40, 30), value) for value in (10, 20, 30, 40, 50)]
    content = encode_image_bytes(pages[0], "TIFF", save_all=True, append_images=pages[1:])
    assert decode_pixels(content, channels=5)[0, 0].tolist() == [10, 20, 30, 40, 50]
    with raises_code("channel_mismatch", 5, 3, error_class=DataError):
        decode_pixels(content)


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (b"", "empty_file"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "unsupported_format"),
        (encode_image_bytes(make_plate_image(0), "JPEG")[:-600], "corrupt_file"),
        (encode_image_bytes(make_plate_image(0))[:-600], "corrupt_file"),
        (encode_npy(np.array(["a"])), "invalid_shape"),
    ],
    ids=["empty", "PostScript", "truncated JPEG", "truncated PNG", "string array"],
)
def test_unreadable_image_is_rejected_with_a_specific_code(content, code):
    with raises_code(code, error_class=DataError):
        decode_pixels(content)


def test_pixel_limit_is_checked_from_the_header():
    header = f"P5 {decoding.MAX_PIXELS // 1_000 + 1} 1000 255 ".encode()
    with raises_code("limit_exceeded", 89, error_class=DataError):
        decode_pixels(header)


def test_range_is_inferred_for_high_bit_depth_images_with_a_narrow_range(tmp_path):
    for seed in range(5):
        temperatures = 29_000 + np.uint16(make_plate_image(seed).convert("L"))
        Image.fromarray(temperatures).save(tmp_path / f"{seed}.png")
    imaging = infer_file_config(tmp_path, {"data": {}}, []).data_schema.imaging
    assert np.ptp(decode_pixels((tmp_path / "0.png").read_bytes(), range=imaging.range)) > 80
