"""Paths on a disk or in object storage. Output is owner-only, atomic, and replaces nothing without `overwrite`."""

import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PurePosixPath

from pyarrow import fs
from pyarrow.fs import FileSelector, FileSystem, FileType

from scoehr.common.errors import ScoehrError

PathOrUri = str | Path

_BUCKET_ROOT_STEM = "_scoehr"
"""The stem of working files for an output at a bucket's root. Parquet readers skip names with a leading underscore."""
_READ_BLOCK_BYTES = 1 << 24


def is_remote(location: PathOrUri) -> bool:
    """Return whether `location` is a URI."""
    return "://" in str(location)


def resolve_local_path(location: PathOrUri) -> Path:
    """Return `location` as an absolute path, or raise if it is a URI."""
    if is_remote(location):
        raise ScoehrError(f"{location} is a URL, but a local or mounted path is required here.")
    return Path(location).expanduser().absolute()


def resolve_location(location: PathOrUri) -> str:
    """Return `location` in a form that is independent of the working directory and has no trailing slash."""
    return str(location).rstrip("/") if is_remote(location) else str(resolve_local_path(location))


def is_bucket_root(location: PathOrUri) -> bool:
    """Return whether `location` is a URI with a bucket and no path."""
    return is_remote(location) and "/" not in resolve_location(location).partition("://")[2]


def get_sibling_path(location: PathOrUri, suffix: str) -> str:
    """Return the path of a working file for the output at `location`: the same path with `suffix` appended.

    A suffix on a bucket's name would name another bucket, so the working files of a bucket's root are inside it.
    """
    resolved = resolve_location(location)
    return f"{resolved}/{_BUCKET_ROOT_STEM}{suffix}" if is_bucket_root(location) else f"{resolved}{suffix}"


def resolve_filesystem(location: PathOrUri) -> tuple[FileSystem, str]:
    """Return the Arrow file system of `location`, and the path within it."""
    if not is_remote(location):
        return fs.LocalFileSystem(), resolve_local_path(location).as_posix()
    scheme, _, path = resolve_location(location).partition("://")
    bucket = path.partition("/")[0]
    if "@" in bucket or "?" in path or ":" in bucket:  # the message omits the URL, which may contain a secret
        raise ScoehrError("A URL cannot hold keys or options. Put them in the environment, such as AWS_ENDPOINT_URL.")
    if scheme == "s3":
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        with _translate_storage_errors(location):
            return _get_s3_filesystem(bucket, region, endpoint), path
    if scheme == "gs":
        return _get_gcs_filesystem(os.environ.get("STORAGE_EMULATOR_HOST")), path
    raise ScoehrError(f"{location} is not a path, s3://BUCKET/PATH or gs://BUCKET/PATH.")


@cache
def _get_s3_filesystem(bucket: str, region: str | None, endpoint: str | None) -> FileSystem:
    if region or endpoint:  # given only a URI, Arrow asks AWS for the bucket's region
        return fs.S3FileSystem(region=region, endpoint_override=endpoint)
    return FileSystem.from_uri(f"s3://{bucket}")[0]


@cache
def _get_gcs_filesystem(emulator_url: str | None) -> FileSystem:
    if not emulator_url:
        return fs.GcsFileSystem()
    scheme, _, host = emulator_url.rpartition("://")
    return fs.GcsFileSystem(anonymous=True, scheme=scheme or "http", endpoint_override=host)


@contextmanager
def _translate_storage_errors(location: PathOrUri) -> Iterator[None]:
    """Show an object store's own message: it has no error number, and contains none of a file's content."""
    try:
        yield
    except OSError as error:
        if not is_remote(location):
            raise
        raise ScoehrError(f"Cannot use {location}: {error}") from None


def get_file_type(location: PathOrUri) -> FileType:
    """Return whether `location` is a file, a directory or absent."""
    filesystem, path = resolve_filesystem(location)
    with _translate_storage_errors(location):
        return filesystem.get_file_info(path).type


def list_directory(directory: PathOrUri) -> list[str]:
    """Return the sorted entry names of `directory`, or an empty list if it does not exist."""
    filesystem, path = resolve_filesystem(directory)
    # On GCS, a non-recursive listing can omit the subdirectories that have no directory marker.
    selector = FileSelector(path, allow_not_found=True, recursive=filesystem.type_name == "gcs")
    with _translate_storage_errors(directory):
        entries = filesystem.get_file_info(selector)
    return sorted({PurePosixPath(entry.path).relative_to(path).parts[0] for entry in entries})


def _read_blocks(location: PathOrUri) -> Iterator[bytes]:
    """Yield the content of a file, or of all files below a directory in path order."""
    filesystem, path = resolve_filesystem(location)
    with _translate_storage_errors(location):
        file_paths = [path]
        if get_file_type(location) != FileType.File:
            entries = filesystem.get_file_info(FileSelector(path, recursive=True))
            file_paths = sorted(entry.path for entry in entries if entry.is_file)
        for file_path in file_paths:
            with filesystem.open_input_stream(file_path, compression=None) as stream:
                while block := stream.read(_READ_BLOCK_BYTES):
                    yield block


def read_bytes(location: PathOrUri) -> bytes:
    """Return the content of the file at `location`."""
    if get_file_type(location) != FileType.File:
        raise ScoehrError(f"There is no file at {location}.")
    return b"".join(_read_blocks(location))


def compute_checksum(location: PathOrUri) -> str:
    """Return the SHA-256, in hexadecimal, of the file at `location` or of the files below it."""
    digest = hashlib.sha256()
    for block in _read_blocks(location):
        digest.update(block)
    return digest.hexdigest()


def write_bytes(location: PathOrUri, content: bytes) -> None:
    """Write `content` atomically to an owner-only file at `location`, replacing any file that is there."""
    with _create_staging_path(location) as staging_path:
        staging_path.touch(mode=0o600)
        staging_path.write_bytes(content)
        _move_path(staging_path, location)


def create_private_directory(directory: PathOrUri) -> None:
    """Create `directory` with owner-only access. In a bucket, the bucket's policy controls access."""
    if not is_remote(directory):
        resolve_local_path(directory).mkdir(mode=0o700, parents=True, exist_ok=True)


@contextmanager
def create_scratch_directory(directory: PathOrUri | None) -> Iterator[str]:
    """Yield an empty private directory that is removed on exit: `directory`, or a temporary one if that is None."""
    if directory is None:
        with tempfile.TemporaryDirectory(prefix="scoehr-") as temporary_directory:
            yield temporary_directory
        return
    remove_path(directory)  # a killed process may have left it
    create_private_directory(directory)
    try:
        yield resolve_location(directory)
    finally:
        remove_path(directory)


def remove_path(location: PathOrUri) -> None:
    """Remove the file or directory at `location`, if there is one."""
    filesystem, path = resolve_filesystem(location)
    file_type = get_file_type(location)
    is_symlink = not is_remote(location) and resolve_local_path(location).is_symlink()
    with _translate_storage_errors(location):
        if file_type == FileType.Directory and not is_symlink:
            try:
                filesystem.delete_dir(path)
            except OSError:  # on GCS, Arrow deletes a prefix's objects and then fails if it has no directory marker
                if get_file_type(location) != FileType.NotFound:
                    raise
        elif file_type != FileType.NotFound:
            filesystem.delete_file(path)


def check_output_path(location: PathOrUri, overwrite: bool, marker_filename: str | None = None) -> None:
    """Raise unless output may be written to `location`.

    Args:
        location: The output path.
        overwrite: Whether an earlier output may be replaced.
        marker_filename: For a directory output, the file that identifies an earlier output of the same command.
            Without it the output is a file, which may replace only a file.
    """
    file_type = get_file_type(location)
    if file_type == FileType.NotFound:
        return
    is_earlier_output = file_type == FileType.File and not marker_filename
    if marker_filename and file_type == FileType.Directory:
        names = [name for name in list_directory(location) if not name.startswith(f"{_BUCKET_ROOT_STEM}.")]
        if not names:
            return
        is_earlier_output = marker_filename in names
    if not overwrite:
        raise ScoehrError(f"{location} already exists. Pass --overwrite to replace it.")
    if not is_earlier_output:
        raise ScoehrError(f"{location} is not an earlier output of this command, so --overwrite will not replace it.")


@contextmanager
def stage_output(
    location: PathOrUri, overwrite: bool, marker_filename: str | None = None, stale_paths: Collection[str] = ()
) -> Iterator[Path]:
    """Yield a private local path at which to build an output, and move it to `location` on success.

    A destination that cannot be written raises on entry, before the output is computed.

    Args:
        location: The output path.
        overwrite: Whether an earlier output may be replaced.
        marker_filename: Makes the output a directory. See `check_output_path`.
        stale_paths: See `commit_staged_directory`.
    """
    check_output_path(location, overwrite, marker_filename)
    if is_remote(location):
        _require_write_access(location)
    if get_file_type(location) == FileType.Directory:
        _require_write_access(f"{resolve_location(location)}/{_BUCKET_ROOT_STEM}")
    with _create_staging_path(location) as staging_path:
        if marker_filename:
            staging_path.mkdir(mode=0o700)
        yield staging_path
        check_output_path(location, overwrite, marker_filename)
        if marker_filename:
            commit_staged_directory(staging_path, location, marker_filename, stale_paths)
        else:
            _move_path(staging_path, location)


@contextmanager
def create_probe_file(location: PathOrUri) -> Iterator[str]:
    """Yield the path of an empty file next to `location`, which is removed on exit."""
    probe_path = get_sibling_path(location, f".{uuid.uuid4().hex[:8]}.probe")
    write_bytes(probe_path, b"")
    try:
        yield probe_path
    finally:
        remove_path(probe_path)


def _require_write_access(location: PathOrUri) -> None:
    with create_probe_file(location):
        pass


def commit_staged_directory(
    staging_directory: PathOrUri, output_directory: PathOrUri, marker_filename: str, stale_paths: Collection[str] = ()
) -> None:
    """Move a finished directory to its destination.

    Files are replaced one by one, at any depth, so a user's own files in an earlier output directory are kept.

    Args:
        staging_directory: The finished output.
        output_directory: The destination.
        marker_filename: The file that is removed first and written last, so that an interrupted move does not look
            complete.
        stale_paths: Relative paths of earlier output files to remove even if nothing replaces them.
    """
    source = resolve_location(staging_directory)
    target = resolve_location(output_directory)
    if not is_remote(target) and get_file_type(target) == FileType.NotFound:
        _move_path(source, target)
        return
    moved_paths = sorted(_iterate_paths_to_move(source, target), key=lambda path: path == marker_filename)
    old_files = [path for path in {*stale_paths, *moved_paths} if get_file_type(f"{target}/{path}") == FileType.File]
    for path in sorted(old_files, key=lambda path: path != marker_filename):
        remove_path(f"{target}/{path}")
    for path in moved_paths:
        _move_path(f"{source}/{path}", f"{target}/{path}")
    for directory in sorted({path.rpartition("/")[0] for path in old_files if "/" in path}, reverse=True):
        if not list_directory(f"{target}/{directory}"):
            remove_path(f"{target}/{directory}")
    remove_path(source)


def _iterate_paths_to_move(source_directory: str, target_directory: str) -> Iterator[str]:
    """Yield the relative paths that merge `source_directory` into `target_directory` without replacing a directory."""
    existing_names = set(list_directory(target_directory))
    for name in list_directory(source_directory):
        source = f"{source_directory}/{name}"
        target = f"{target_directory}/{name}"
        if name in existing_names and get_file_type(target) != get_file_type(source):
            raise ScoehrError(f"{target} is not an earlier output of this command, so --overwrite will not replace it.")
        if name in existing_names and get_file_type(target) == FileType.Directory:
            yield from (f"{name}/{child}" for child in _iterate_paths_to_move(source, target))
        else:
            yield name


@contextmanager
def _create_staging_path(location: PathOrUri) -> Iterator[Path]:
    """Yield a path in a private temporary directory, on the same file system as a local `location`."""
    path = Path(resolve_location(location))
    parent = None if is_remote(location) else path.parent
    if parent:
        parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", suffix=".partial", dir=parent) as directory:
        yield Path(directory) / path.name


def _move_path(source: PathOrUri, target: PathOrUri) -> None:
    source_filesystem, source_path = resolve_filesystem(source)
    target_filesystem, target_path = resolve_filesystem(target)
    with _translate_storage_errors(target):
        if not is_remote(target):
            shutil.move(source_path, target_path)  # a rename, unless the target directory is a separate mount
        elif is_remote(source):
            source_filesystem.move(source_path, target_path)
        else:
            fs.copy_files(
                source_path, target_path, source_filesystem=source_filesystem, destination_filesystem=target_filesystem
            )
