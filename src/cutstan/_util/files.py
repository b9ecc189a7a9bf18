"""Text reading, atomic writes and directory locks, with errors that name the file."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO

from cutstan.errors import CutstanError, Location

PathLike = str | os.PathLike[str]
LOCK_FILE = ".lock"


def read_text(path: PathLike, kind: str) -> str:
    """Reads a UTF-8 file. `kind` describes it in error messages, such as "data file"."""
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise CutstanError(f"The {kind} is not UTF-8 text.", Location(str(path)), "Save it as UTF-8.") from None
    except OSError as error:
        raise CutstanError(f"Cannot read the {kind}: {error.strerror}.", Location(str(path))) from None


def locate_offset(file: str, text: str, offset: int) -> Location:
    """Returns the location of `offset` in `text`. A long line is truncated to 100 characters on each side."""
    line_start = text.rfind("\n", 0, offset) + 1
    line = text[max(line_start, offset - 100) : offset + 100].partition("\n")[0]
    return Location(file, text.count("\n", 0, offset) + 1, offset - line_start + 1, line)


def create_directory(path: PathLike) -> Path:
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CutstanError(f"Cannot create the directory: {error.strerror}.", Location(str(path))) from None
    return Path(path)


@contextmanager
def write_atomically(path: Path, *, is_locked: bool = False) -> Iterator[Path]:
    """Yields a temporary path, which is renamed to `path` if the block succeeds.

    With `is_locked`, the caller is the directory's only writer. The temporary name is then fixed, so that files left
    by killed processes do not accumulate.
    """
    temporary_path = path.with_name(".partial" if is_locked else f".{os.urandom(6).hex()}.partial")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_durably(path: Path, content: bytes) -> None:
    """Writes atomically with fsync, into a locked directory. A file that already has this content is not touched."""
    if path.is_file() and path.read_bytes() == content:
        return
    with write_atomically(path, is_locked=True) as temporary_path, temporary_path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def open_output(path: PathLike) -> Iterator[BinaryIO]:
    """Opens an output that the user named. A regular file is written atomically, and a pipe or device directly."""
    is_special_file = os.path.exists(path) and not os.path.isfile(path)
    destination = nullcontext(Path(path)) if is_special_file else write_atomically(Path(os.path.realpath(path)))
    try:
        with destination as writable_path, writable_path.open("wb") as file:
            yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CutstanError(f"Cannot write the file: {error.strerror or error}.", Location(str(path))) from None


def write_output(path: PathLike, content: bytes) -> None:
    with open_output(path) as file:
        file.write(content)


@contextmanager
def lock_directory(directory: Path, busy_message: str | None) -> Iterator[None]:
    """Holds an exclusive lock, which the operating system releases when the process exits.

    If another process holds it, raises `busy_message`, or waits if that is None.
    """
    from filelock import FileLock, Timeout

    lock = FileLock(directory / LOCK_FILE)
    try:
        lock.acquire(blocking=busy_message is None)
    except Timeout:
        hint = "Wait for it, or choose another directory."
        raise CutstanError(str(busy_message), Location(str(directory)), hint) from None
    except OSError as error:
        raise CutstanError(f"Cannot lock the directory: {error.strerror}.", Location(str(directory))) from None
    try:
        yield
    finally:
        lock.release()


def get_absolute_paths(sources: Iterable[object]) -> tuple[Path, ...]:
    """Returns the absolute path of each of `sources` that is a path, and skips the others."""
    return tuple(Path(source).absolute() for source in sources if isinstance(source, str | os.PathLike))
