"""The image decoder that training, scoring and serving share."""

from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from oddmill.errors import DataError
from oddmill.inference.schema import MAX_CHANNELS, ImageOptions
from oddmill.io.directories import SampleFile

# Just below the size at which Pillow warns.
MAX_PIXELS = 89_000_000

# An allowlist, so that no upload reaches a plugin that starts a subprocess, as EPS does.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "JPEG2000", "AVIF")
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, KeyError, IndexError, TypeError)


class DecodedImage(NamedTuple):
    """An image with its EXIF orientation applied.

    Attributes:
        bands: One RGB image, or one image per channel. A large JPEG may be downscaled.
        width: The full width, regardless of downscaling.
        height: The full height.
        mode: The file's Pillow mode, or its NumPy dtype.
    """

    bands: list[Image.Image]
    width: int
    height: int
    mode: str

    def to_array(self, options: ImageOptions, size: tuple[int, int] | None = None) -> np.ndarray:
        """Return (height, width, channels) in uint8, resized to `size` without cropping.

        `size` is (width, height), and defaults to a square of `options.size`.

        Raises:
            DataError: The number of channels differs from `options.channels`.
        """
        size = size or (options.size, options.size)
        if self.channels != options.channels:
            raise DataError(
                f"the image has {self.channels} channels, expected {options.channels}",
                code="channel_mismatch",
            )
        resized_bands = [
            _convert_to_uint8(band, options).resize(size, Image.Resampling.BICUBIC, reducing_gap=3)
            for band in self.bands
        ]
        if len(resized_bands) == 1:
            return np.asarray(resized_bands[0].convert("RGB"))
        return np.dstack([np.asarray(band) for band in resized_bands])

    @property
    def channels(self) -> int:
        """Greyscale counts as 3, so that a source can mix it with colour."""
        return len(self.bands) if len(self.bands) > 1 else 3

    @property
    def is_high_bit_depth(self) -> bool:
        return self.bands[0].mode in ("I", "F")


def decode_image(file: IO[bytes], min_size: int | None = None) -> DecodedImage:
    """Decode an image or a .npy array. A JPEG may be downscaled to `min_size` pixels per side.

    Raises:
        DataError: `file` is empty, corrupt or in an unsupported format, or exceeds a limit.
    """
    try:
        magic = file.read(6)
        file.seek(0)
        if not magic:
            raise DataError("the file is empty", code="empty_file")
        return _decode_npy(file) if magic == b"\x93NUMPY" else _decode_with_pillow(file, min_size)
    except DataError:
        raise
    except Image.DecompressionBombError:
        raise _make_pixel_limit_error() from None
    except Image.UnidentifiedImageError:
        raise DataError(
            "the file is not an image in JPEG, PNG, TIFF, BMP, WebP, GIF, PNM, JPEG 2000, AVIF or"
            " .npy format",
            code="unsupported_format",
        ) from None
    except _DECODING_ERRORS as error:
        raise DataError(f"the image is corrupt: {error}", code="corrupt_file") from error


def is_mask(file: SampleFile) -> bool:
    """Return whether `file` is named like a mask, and four values cover 85% of its pixels."""
    if not file.may_be_mask:
        return False
    try:
        with file.path.open("rb") as stream:
            band = decode_image(stream).bands[0]
    except OSError, DataError:
        return False
    pixels = np.asarray(band.convert("F").resize((64, 64), Image.Resampling.NEAREST))
    _, counts = np.unique(pixels, return_counts=True)
    return bool(np.sort(counts)[-4:].sum() > 0.85 * pixels.size)


def _decode_with_pillow(file: IO[bytes], min_size: int | None) -> DecodedImage:
    image = Image.open(file, formats=_FORMATS)
    width, height = image.size
    mode = image.mode
    page_count = getattr(image, "n_frames", 1) if image.format == "TIFF" else 1
    if width * height * page_count > MAX_PIXELS:
        raise _make_pixel_limit_error()
    if min_size:
        image.draft(None, (min_size, min_size))
    bands = []
    for page in ImageSequence.Iterator(image) if page_count > 1 else [image]:
        # A smaller page is a preview, not a channel.
        if page_count == 1 or page.size == (width, height):
            bands.append(_normalize_mode(ImageOps.exif_transpose(page)))
    if len(bands) > 1:
        bands = [channel for band in bands for channel in band.split()]
    if (bands[0].width > bands[0].height) != (width > height):
        width, height = height, width
    return _check_channel_count(DecodedImage(bands, width, height, mode))


def _decode_npy(file: IO[bytes]) -> DecodedImage:
    npy = np.lib.format
    header_readers = {1: npy.read_array_header_1_0, 2: npy.read_array_header_2_0}
    shape, _, dtype = header_readers[npy.read_magic(file)[0]](file)
    if len(shape) not in (2, 3) or dtype.kind not in "uif" or not all(shape):
        raise DataError(
            "the array must be numeric, of shape (height, width) or (height, width, channels),"
            f" got {dtype} {shape}",
            code="invalid_shape",
        )
    if np.prod(shape, dtype=object) > MAX_PIXELS:
        raise _make_pixel_limit_error()
    file.seek(0)
    array = np.atleast_3d(np.load(file))
    band_dtype = {"uint8": np.uint8}.get(dtype.name, np.float32 if dtype.kind == "f" else np.int32)
    bands = [Image.fromarray(band.astype(band_dtype)) for band in array.transpose(2, 0, 1)]
    return _check_channel_count(DecodedImage(bands, shape[1], shape[0], dtype.name))


def _check_channel_count(image: DecodedImage) -> DecodedImage:
    if image.channels > MAX_CHANNELS:
        raise DataError(
            f"the image has {image.channels} channels; the limit is {MAX_CHANNELS}",
            code="limit_exceeded",
        )
    return image


def _normalize_mode(image: Image.Image) -> Image.Image:
    """Convert to mode L, RGB, I or F. Transparent pixels are composited on white."""
    if image.mode.startswith("I") or image.mode == "F":
        return image.convert(image.mode[0])
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _convert_to_uint8(band: Image.Image, options: ImageOptions) -> Image.Image:
    """Scale by a fixed range. Scaling by the image's own range would hide underexposure."""
    if band.mode not in ("I", "F"):
        return band
    black, white = options.range or (0, 65_535 if band.mode == "I" else 1)
    normalized = np.nan_to_num((np.asarray(band, np.float32) - black) / (white - black))
    return Image.fromarray((normalized.clip(0, 1) * 255).round().astype(np.uint8))


def _make_pixel_limit_error() -> DataError:
    return DataError(
        f"the image has more than {MAX_PIXELS // 10**6} million pixels", code="limit_exceeded"
    )
