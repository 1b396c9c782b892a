"""Exclusive access to an output for the duration of a job."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from besra.errors import require
from besra.support.files import convert_write_errors
from besra.support.outputs import build_file_name, get_file_id

_LOCK_SUFFIX = ".besra-lock"
_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


@contextmanager
def lock_output(path: Path, is_directory: bool = False) -> Iterator[None]:
    """Raise `Error` if another job holds `path`. The operating system releases a killed job's lock.

    The lock is on a separate hidden file, because Windows and SMB block access to a locked file.
    """
    with ExitStack() as cleanup:
        with convert_write_errors(path):
            target = Path(os.path.realpath(path))
            if is_directory:
                target.mkdir(parents=True, exist_ok=True)
                lock_path = target / _LOCK_SUFFIX
            elif os.access(target.parent, os.W_OK):
                lock_path = target.with_name(build_file_name(f".{target.name}", _LOCK_SUFFIX))
            else:
                lock_path = target
            descriptor = os.open(lock_path, os.O_RDWR | os.O_CREAT, 0o666)
            close_descriptor = cleanup.enter_context(ExitStack())
            close_descriptor.callback(os.close, descriptor)
            is_locked = _try_lock(descriptor)
            status = os.fstat(descriptor)
        # The previous holder may have deleted the lock file between our open and our lock.
        is_current = get_file_id(lock_path) == (status.st_dev, status.st_ino)
        require(
            is_locked and is_current,
            f"{path}: another job is writing the output; wait for that job to end, or specify another output",
        )
        try:
            yield
        finally:
            if sys.platform == "win32":  # where an open file cannot be deleted
                close_descriptor.close()
            if lock_path != target:
                with suppress(OSError):
                    lock_path.unlink()


def _try_lock(descriptor: int) -> bool:
    """Return False if another descriptor holds the lock. A file system without locks grants every request."""
    from filelock import lock_descriptor

    try:
        return lock_descriptor(descriptor, blocking=False)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
        return True
