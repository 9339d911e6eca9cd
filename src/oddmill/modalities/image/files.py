"""The file extensions of images."""

IMAGE_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in (
        *("jpg", "jpeg", "jpe", "jfif", "png", "bmp", "tif", "tiff", "webp", "gif", "pgm", "ppm"),
        *("pnm", "jp2", "avif", "npy"),
        # These cannot be decoded. They are listed so that they are reported, not ignored.
        *("heic", "heif", "dng"),
    )
)
