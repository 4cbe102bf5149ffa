"""The latest checkpoint of a long job, in a private file next to the job's output until that is complete."""

import hashlib
from collections.abc import Iterable

from pyarrow.fs import FileType

from scoehr.common.errors import ScoehrError
from scoehr.common.progress import ProgressReporter
from scoehr.common.storage import PathOrUri, get_file_type, get_sibling_path, read_bytes, write_bytes

CHECKPOINT_VERSION = 2
"""Part of every fingerprint. Increment it when the content of any checkpoint changes its meaning."""
_DIGEST_SIZE = hashlib.sha256().digest_size


def get_checkpoint_path(output_path: PathOrUri) -> str:
    """Return the checkpoint path of the job that writes `output_path`."""
    return get_sibling_path(output_path, ".checkpoint")


def compute_fingerprint(inputs: Iterable[str | bytes]) -> bytes:
    """Return the SHA-256 digest that identifies a job by its `inputs`: everything that determines its result."""
    digest = hashlib.sha256(str(CHECKPOINT_VERSION).encode())
    for content in inputs:
        digest.update(hashlib.sha256(content.encode() if isinstance(content, str) else content).digest())
    return digest.digest()


class CheckpointStore:
    """A file that holds a job's fingerprint, the checksum of its checkpoint, and the checkpoint.

    Args:
        fingerprint: The result of `compute_fingerprint`. A file with another fingerprint cannot be resumed.
        path: The file, or None to keep no checkpoint.
        resume: Whether to load an existing file.
        reporter: Receives messages about resuming and about failed writes.
    """

    def __init__(self, fingerprint: bytes, path: PathOrUri | None, resume: bool, reporter: ProgressReporter) -> None:
        self._fingerprint = fingerprint
        self._path = path
        self._reporter = reporter
        self._resumed_checkpoint: bytes | None = None
        if path and resume and get_file_type(path) == FileType.File:
            self._resumed_checkpoint = self._read_checkpoint(path)
            reporter.log_message(f"Resuming from {path}.")
        elif resume:
            reporter.log_message("There is no checkpoint to resume, so the work starts from the beginning.")

    def load_checkpoint(self) -> bytes | None:
        """Return the checkpoint to resume from, if there is one."""
        return self._resumed_checkpoint

    def save_checkpoint(self, checkpoint: bytes) -> None:
        """Replace the file's content with `checkpoint`. A failure is only a warning: a full disk may be cleared."""
        if not self._path:
            return
        try:
            write_bytes(self._path, self._fingerprint + hashlib.sha256(checkpoint).digest() + checkpoint)
        except (OSError, ScoehrError) as error:
            reason = getattr(error, "strerror", error)
            self._reporter.log_message(f"Warning: could not save the checkpoint {self._path}: {reason}.")

    def _read_checkpoint(self, path: PathOrUri) -> bytes:
        content = read_bytes(path)
        fingerprint = content[:_DIGEST_SIZE]
        checksum = content[_DIGEST_SIZE : 2 * _DIGEST_SIZE]
        checkpoint = content[2 * _DIGEST_SIZE :]
        if checksum != hashlib.sha256(checkpoint).digest():
            raise ScoehrError(f"The checkpoint {path} is damaged. Omit --resume to start again.")
        if fingerprint != self._fingerprint:
            raise ScoehrError(
                f"The checkpoint {path} was written for other data or settings, or by another version of ScoEHR, "
                "so it cannot be resumed."
            )
        return checkpoint
