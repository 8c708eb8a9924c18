"""A run's memory-mapped slot: written before each unit, and still there after any death."""

import ctypes
import fcntl
import mmap
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pydantic import ValidationError

from lazaretto.model.position import COUNTER_BYTES, InStep, Position
from lazaretto.worker.ipc.folder import WorkerFolder

LINES = 20
LINE_LENGTH = 300
_LINE_BYTES = 4 * LINE_LENGTH + 200
_POSITION_BYTES = 128 * 1024
_STEP_BYTES = 16 * 1024


class _Header(ctypes.Structure):
    _fields_ = (
        # Written by the run.
        ("pid", ctypes.c_int64),
        ("thread", ctypes.c_uint64),
        ("positions", ctypes.c_uint64),
        ("since", ctypes.c_double),
        ("lines", ctypes.c_uint64),
        ("aside", ctypes.c_int64),  # waiting for the store, which is not the unit's time
        ("closed", ctypes.c_bool),  # out of the job's code for good
        ("finished", ctypes.c_bool),  # it has left the monitor nothing to do
        ("counters", ctypes.c_int64 * (COUNTER_BYTES // 8)),
        ("written", ctypes.c_int64),  # the last record that a running unit has written
        ("unit", ctypes.c_int64),  # the one that has told of its progress, or 0
        ("unit_done", ctypes.c_double),
        ("unit_total", ctypes.c_double),
        # Written by the monitor.
        ("asked", ctypes.c_bool),
        ("peak", ctypes.c_uint64),
        ("peak_position", ctypes.c_uint64),
    )


_LINES_AT = ctypes.sizeof(_Header)
_POSITIONS_AT = _LINES_AT + LINES * _LINE_BYTES
_STEP_AT = _POSITIONS_AT + 2 * _POSITION_BYTES
_SIZE = _STEP_AT + _STEP_BYTES


class Slot:
    """The pool process of a run creates and writes it, and the monitor reads it."""

    def __init__(self, folder: WorkerFolder, token: str, *, create: bool = False) -> None:
        path = folder.path / "runs" / token
        self.stack_path = folder.path / "stacks" / token
        draft = folder.path / f"draft-{token}"
        self._file = (draft if create else path).open("w+b" if create else "r+b")
        if create:
            # Written out, because touching a hole of a full disk would be a SIGBUS.
            self._file.write(bytes(_SIZE))
            self._file.flush()
        self._map: mmap.mmap | bytearray = mmap.mmap(self._file.fileno(), _SIZE)
        self.header = _Header.from_buffer(self._map)
        self.counters = memoryview(self._map)[_Header.counters.offset :][:COUNTER_BYTES].cast("q")
        if create:
            self.header.pid = os.getpid()
            self.header.thread = threading.get_ident()
            self.header.since = time.monotonic()
            draft.rename(path)

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def close(self) -> None:
        """Give the file back now: a run's objects refer to each other, and so are freed late.

        A thread that outlives the run may still write its position, which then goes nowhere.
        """
        self.counters.release()
        self.header = _Header.from_buffer_copy(self.header)
        # The mapping, with its own descriptor, goes with the last reference to it.
        self._map = bytearray()
        self._file.close()

    def write_position(self, position: Position) -> None:
        # Into the half that is not being read, so that a death mid-write spoils nothing.
        number = self.header.positions + 1
        self._put(_POSITIONS_AT + number % 2 * _POSITION_BYTES, position.model_dump_json().encode())
        self.header.since = time.monotonic()
        self.header.positions = number

    def position(self) -> tuple[int, Position | None]:
        """The current position and its number. None before the first, or while they fly past."""
        number = self.header.positions
        data = self._get(_POSITIONS_AT + number % 2 * _POSITION_BYTES)
        if number != self.header.positions:
            return number, None
        try:
            return number, Position.model_validate_json(data)
        except ValidationError:
            return number, None

    def write_step(self, step: InStep | None) -> None:
        self._put(_STEP_AT, step.model_dump_json().encode()[: _STEP_BYTES - 4] if step else b"")

    def step(self) -> InStep | None:
        """The inner step that the unit at the position is in."""
        try:
            return InStep.model_validate_json(self._get(_STEP_AT))
        except ValidationError:
            return None

    def write_line(self, line: str) -> None:
        data = line.encode(errors="replace")[: _LINE_BYTES - 4]
        self._put(_LINES_AT + self.header.lines % LINES * _LINE_BYTES, data)
        self.header.lines += 1

    def lines(self) -> list[str]:
        span = range(max(0, self.header.lines - LINES), self.header.lines)
        starts = (_LINES_AT + number % LINES * _LINE_BYTES for number in span)
        return [self._get(start).decode(errors="replace") for start in starts]

    @property
    def peak(self) -> int:
        """The most memory that the monitor saw in use at the current position."""
        return int(self.header.peak) if self.header.peak_position == self.header.positions else 0

    @contextmanager
    def locked(self, patience: float | None = None) -> Iterator[None]:
        """Keeps the monitor's report of progress from landing after the run's own last report.

        After `patience` seconds, the block runs without the lock.
        """
        deadline = time.monotonic() + (patience or 0)
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(self._file, fcntl.LOCK_EX | (fcntl.LOCK_NB if patience else 0))
                break
            if time.monotonic() > deadline:
                break
            time.sleep(0.01)
        try:
            yield
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def _put(self, start: int, data: bytes) -> None:
        self._map[start : start + 4 + len(data)] = len(data).to_bytes(4) + data

    def _get(self, start: int) -> bytes:
        size = int.from_bytes(self._map[start : start + 4])
        return bytes(self._map[start + 4 : start + 4 + size])
