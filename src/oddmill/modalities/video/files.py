"""Finds video files and directories of frames."""

from collections.abc import Collection
from pathlib import Path, PurePosixPath

from oddmill.errors import SourceError
from oddmill.io.directories import SampleFile, list_sample_files
from oddmill.modalities.image.files import IMAGE_SUFFIXES

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts")


def list_clips(path: Path, skip: Collection[Path] = ()) -> list[SampleFile]:
    """List the video files and frame directories at or below `path`, except those in `skip`.

    Images beside or above a video file are treated as previews, not as frames.

    Raises:
        SourceError: `path` does not exist, or contains no clip.
    """
    if not path.exists():
        raise SourceError(f"{path} does not exist", code="missing_source")
    if not path.is_dir():
        return [SampleFile(path.name, path)]
    files = list_sample_files(path, {*VIDEO_SUFFIXES, *IMAGE_SUFFIXES}, skip)
    clips = {file.name: file for file in files if file.path.suffix.lower() in VIDEO_SUFFIXES}
    preview_directories = {directory for name in clips for directory in PurePosixPath(name).parents}
    for file in files:
        if (directory := PurePosixPath(file.name).parent) not in preview_directories:
            name = str(directory) if directory.parts else path.resolve().name
            clips.setdefault(name, file._replace(name=name, path=path / directory))
    if not clips:
        raise SourceError(
            f"{path} contains no clips: expected frame directories or"
            f" {', '.join(VIDEO_SUFFIXES)} files",
            code="empty_source",
        )
    return [clips[name]._replace(may_be_mask=False) for name in sorted(clips)]
