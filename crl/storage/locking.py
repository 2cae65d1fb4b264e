"""Keeps two processes from writing the same file."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from crl.storage.atomic import companion, real


@contextmanager
def locked(paths: Iterable[Path], wait: float = 0) -> Iterator[None]:
    """Holds a lock on each file, waiting `wait` seconds for it. The system frees those of a killed process.

    Missing folders are made, and are removed again if they stay empty.
    """
    with ExitStack() as stack:
        for target, path in {real(path): path for path in paths}.items():
            if target.exists() and not target.is_file():
                raise ValueError(f"Cannot write to {path}: it is a folder or a device. Choose another name.")
            lock = companion(target, "lock")
            try:
                for folder in reversed(target.parents):
                    if not folder.is_dir():
                        folder.mkdir(exist_ok=True)
                        stack.callback(_remove, folder)
                stack.enter_context(FileLock(lock, timeout=wait))
            except Timeout:
                raise ValueError(
                    f"Another process is writing {path}. Wait for it to end, or write somewhere else."
                ) from None
            except OSError as error:
                raise ValueError(
                    f"Cannot write to {path.parent}: {error.strerror}. Choose another folder."
                ) from None
            # This runs before the release, and filelock drops a lock that it wins on a removed file.
            stack.callback(_remove, lock)
        yield


def _remove(path: Path) -> None:
    with suppress(OSError):  # The folder has content, or Windows has the lock open and removes it itself.
        path.rmdir() if path.is_dir() else path.unlink()
