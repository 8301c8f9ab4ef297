"""Nameless files, which carry a child's orders, input and output."""

import os
import tempfile


class Buffers:
    """Owns descriptors, and closes them all together."""

    def __init__(self) -> None:
        self._open: list[int] = []

    def __enter__(self) -> "Buffers":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def new(self, content: bytes = b"") -> int:
        """A real file, since programs call fstat and mmap on their standard input."""
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("rollgym")
        else:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        self._open.append(descriptor)
        _write(descriptor, content)
        return descriptor

    def close(self) -> None:
        while self._open:
            os.close(self._open.pop())


def read(descriptor: int) -> bytes:
    size = os.fstat(descriptor).st_size
    return os.pread(descriptor, size, 0) if size else b""


def rewrite(descriptor: int, content: bytes = b"") -> None:
    os.ftruncate(descriptor, 0)
    os.lseek(descriptor, 0, os.SEEK_SET)
    _write(descriptor, content)


def _write(descriptor: int, content: bytes) -> None:
    done = 0
    while done < len(content):
        done += os.pwrite(descriptor, memoryview(content)[done:], done)
