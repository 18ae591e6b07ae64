"""Save snapshots while the server keeps serving.

A save forks the process. The child sees the data as it was at that instant, writes it to a
temporary file, flushes that to disk and renames it over the snapshot. Until the rename, the
previous snapshot is untouched, whatever fails or is killed. The parent only waits for the end of a
pipe, through which the child reports an error.

The fork runs as a callback of the event loop, so it never falls inside a transaction or a script.
One save runs at a time. A request that arrives during a save starts another one afterwards, because
the running one lacks the latest writes.

The child closes the sockets that it inherits, and does not rename its file if the parent has died.
It therefore cannot interfere with a server that is started in the parent's place.
"""

import contextlib
import gc
import logging
import os
import signal
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from keyrail.server.engine.configuration import parse_save_schedule
from keyrail.server.engine.engine import Engine
from keyrail.server.engine.keyspace import Database, KeyspaceObserver
from keyrail.server.frontends.tcp_server import TcpServer
from keyrail.server.protocol.errors import CommandError
from keyrail.server.rdb.files import get_temporary_path
from keyrail.server.snapshots.storage import load_snapshot, lock_snapshot, write_snapshot

_CHECK_INTERVAL_SECONDS = 0.25
_RETRY_DELAY_SECONDS = 5.0
_CHILD_NICENESS = 10
_MAX_ERROR_BYTES = 512  # a pipe delivers this much in one piece
_log = logging.getLogger("keyrail.server")

SaveCallback = Callable[[CommandError | None], None]


@dataclass(slots=True)
class _RunningSave:
    process_id: int
    pipe_descriptor: int
    change_count: int
    started_at: float
    callbacks: list[SaveCallback]


class SnapshotSaver(KeyspaceObserver):
    """The `SnapshotService` of `server`, which also counts the changes since the last save."""

    def __init__(self, server: TcpServer, path: Path) -> None:
        """Lock `path` and load it into the engine of `server`. Raise SnapshotError."""
        self._server, self._engine = server, server.engine
        self._path = path.resolve()  # a save must not replace a symbolic link
        self._lock_file = lock_snapshot(self._path)
        load_snapshot(self._engine, self._path)
        self.saved_at = self._engine.now
        self._change_count = self._save_count = 0
        self._last_duration_seconds = -1
        self._is_requested, self._saves_at_exit = False, True
        self._succeeded_at = time.monotonic()
        self._failed_at: float | None = None
        self._libraries = dict(self._engine.libraries)
        self._running_save: _RunningSave | None = None
        self._callbacks: list[SaveCallback] = []
        self._engine.snapshots = self
        self._engine.set_observer_enabled(self, True)
        server.loop.call_soon(self._check_schedule)

    @property
    def is_saving(self) -> bool:
        return self._is_requested or self._running_save is not None

    def request_save(self, callback: SaveCallback | None = None) -> None:
        if callback is not None:
            self._callbacks.append(callback)
        if not self._is_requested:
            self._is_requested = True
            self._server.loop.call_soon(self._start_requested_save)

    def save_before_exit(self) -> bool:
        callbacks, started_at = self._cancel_saves(), time.monotonic()
        if not (callbacks or self._count_changes()) and os.path.exists(self._path):
            return True
        error_text = _try_write_snapshot(self._engine, self._path, lambda: True)
        self._record_result(error_text, self._change_count, started_at, callbacks)
        return not error_text

    def stop_server(self, should_save: bool) -> None:
        self._saves_at_exit = should_save
        self._server.stop()

    def close(self) -> bool:
        """Save for the last time, after the server has stopped. Return whether that succeeded."""
        with self._lock_file:
            if self._saves_at_exit:
                return self.save_before_exit()
            self._cancel_saves()
            return True

    def get_info_fields(self) -> Mapping[str, object]:
        return {
            "rdb_changes_since_last_save": self._count_changes(),
            "rdb_bgsave_in_progress": int(self.is_saving),
            "rdb_last_save_time": self.saved_at // 1000,
            "rdb_last_bgsave_status": "ok" if self._failed_at is None else "err",
            "rdb_last_bgsave_time_sec": self._last_duration_seconds,
            "rdb_saves": self._save_count,
        }

    def on_key_modified(self, db: Database, key: bytes) -> None:
        self._change_count += 1

    on_metadata_modified = on_key_modified

    def before_flush(self, db: Database) -> None:
        self._change_count += len(db.data)

    def before_swap(self, first_db: Database, second_db: Database) -> None:
        self._change_count += 1

    def _count_changes(self) -> int:
        if self._libraries != self._engine.libraries:  # observers are not told about libraries
            self._libraries = dict(self._engine.libraries)
            self._change_count += 1
        return self._change_count

    def _check_schedule(self) -> None:
        self._server.loop.call_later(_CHECK_INTERVAL_SECONDS, self._check_schedule)
        if self.is_saving or not (change_count := self._count_changes()):
            return
        if self._failed_at and time.monotonic() < self._failed_at + _RETRY_DELAY_SECONDS:
            return
        unsaved_seconds = time.monotonic() - self._succeeded_at
        if any(
            unsaved_seconds >= seconds and change_count >= min_change_count
            for seconds, min_change_count in parse_save_schedule(self._engine.settings.save)
        ):
            self.request_save()

    def _start_requested_save(self) -> None:
        if not self._is_requested or self._running_save is not None:
            return
        callbacks, self._callbacks, self._is_requested = self._callbacks, [], False
        started_at = time.monotonic()
        try:
            process_id, descriptor = _fork_writer(self._engine, self._path)
        except OSError as error:
            self._record_result(f"cannot fork: {error.strerror}", 0, started_at, callbacks)
            self._server.run_timers()  # resumes the clients that waited in SAVE
            return
        save = _RunningSave(process_id, descriptor, self._count_changes(), started_at, callbacks)
        self._running_save = save
        self._server.loop.add_reader(descriptor, self._read_pipe, save)

    def _read_pipe(self, save: _RunningSave) -> None:
        error_text = os.read(save.pipe_descriptor, _MAX_ERROR_BYTES).decode(errors="replace")
        if (exit_code := self._reap_child(save)) and not error_text:
            error_text = f"the saving process ended with status {exit_code}"
        self._record_result(error_text, save.change_count, save.started_at, save.callbacks)
        self._server.run_timers()  # resumes the clients that waited in SAVE
        self._start_requested_save()

    def _cancel_saves(self) -> list[SaveCallback]:
        """Stop the running save and forget the requested one. Return the callbacks of both."""
        callbacks, self._callbacks, self._is_requested = self._callbacks, [], False
        if (save := self._running_save) is None:
            return callbacks
        os.kill(save.process_id, signal.SIGKILL)
        self._reap_child(save)
        return save.callbacks + callbacks

    def _reap_child(self, save: _RunningSave) -> int:
        """Wait for the exiting child, release what `save` holds, and return the exit code."""
        self._running_save = None
        if not self._server.loop.is_closed():
            self._server.loop.remove_reader(save.pipe_descriptor)
        os.close(save.pipe_descriptor)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(save.process_id, 0)[1])
        with contextlib.suppress(OSError):  # it remains only if the child was killed
            get_temporary_path(self._path, save.process_id).unlink()
        return exit_code

    def _record_result(
        self, error_text: str, change_count: int, started_at: float, callbacks: list[SaveCallback]
    ) -> None:
        """Record the end of a save of `change_count` changes, which failed if `error_text`."""
        now, error = time.monotonic(), None
        self._last_duration_seconds = round(now - started_at)
        if error_text:
            self._failed_at = now
            _log.error("cannot save the snapshot %s: %s", self._path, error_text)
            error = CommandError(f"ERR cannot save the snapshot: {error_text}")
        else:
            self._failed_at, self._succeeded_at = None, now
            self.saved_at = self._engine.clock() // 1_000_000
            self._change_count -= change_count
            self._save_count += 1
            _log.info("saved the snapshot %s in %.2f s", self._path, now - started_at)
        for callback in callbacks:
            callback(error)


def _fork_writer(engine: Engine, path: Path) -> tuple[int, int]:
    """Start a child that saves `engine`. Return its ID and the pipe to read, or raise OSError."""
    read_descriptor, write_descriptor = os.pipe()
    parent_id = os.getpid()
    try:
        # Python warns if there are other threads. The child uses none of their locks.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            process_id = os.fork()
        if not process_id:
            _run_child(engine, path, write_descriptor, parent_id)
    except OSError:
        os.close(read_descriptor)
        raise
    finally:
        os.close(write_descriptor)
    return process_id, read_descriptor


def _run_child(engine: Engine, path: Path, pipe_descriptor: int, parent_id: int) -> NoReturn:
    exit_code = 1
    try:
        gc.disable()  # a collection would write to every object, and so copy every page
        signal.set_wakeup_fd(-1)
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, signal.SIG_DFL)
        os.closerange(3, pipe_descriptor)
        os.closerange(pipe_descriptor + 1, os.sysconf("SC_OPEN_MAX"))
        os.nice(_CHILD_NICENESS)
        error_text = _try_write_snapshot(engine, path, lambda: os.getppid() == parent_id)
        os.write(pipe_descriptor, error_text.encode("ascii", "replace")[:_MAX_ERROR_BYTES])
        exit_code = int(bool(error_text))
    finally:
        os._exit(exit_code)


def _try_write_snapshot(engine: Engine, path: Path, should_commit: Callable[[], bool]) -> str:
    """Call `write_snapshot`, and return the reason for its failure, or "" if it succeeds."""
    try:
        write_snapshot(engine, path, should_commit)
    except OSError as error:
        return error.strerror or type(error).__name__
    except MemoryError:
        return "out of memory"
    return ""
