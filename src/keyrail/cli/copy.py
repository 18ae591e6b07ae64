"""The `keyrail copy` command."""

import contextlib
import re
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from keyrail.errors import ConfigError, Error
from keyrail.transfer.copier import Copier, CopyReport
from keyrail.transfer.endpoint import Endpoint, KeyFailure, TransferError
from keyrail.transfer.files import FileEndpoint
from keyrail.transfer.servers import ServerEndpoint

_EXIT_COMPLETE, _EXIT_INCOMPLETE, _EXIT_STOPPED, _EXIT_INTERRUPTED = 0, 1, 2, 130
_MISTYPED_URL = re.compile(r"(redis|valkey)[\w+]*:.*|([^/]*@)?[\w.-]+:\d+(/\d*)?")

_Flag = Annotated[bool, Parameter(negative=())]


def copy(
    source: Annotated[str, Parameter(env_var="KEYRAIL_COPY_SOURCE")],
    target: Annotated[str, Parameter(env_var="KEYRAIL_COPY_TARGET")],
    *,
    replace: _Flag = False,
    verify: _Flag = False,
    show_keys: _Flag = False,
    timeout: float = 60.0,
) -> None:
    """Copy keys and function libraries between servers and RDB files.

    The exit status is 0 if everything was copied, 1 if something was not, and 2 if the copy could
    not start or finish. After an interruption, run the same command again.

    Parameters
    ----------
    source
        A URL or an RDB file. A URL with a database number selects only that database.
    target
        A URL or an RDB file. Keys keep their database number, unless the URL has one.
    replace
        Overwrite keys, function libraries or a file that the target already has.
    verify
        Afterwards, read both sides again and compare every value and expiry time.
    show_keys
        Print each key that was not copied or differs.
    timeout
        Seconds to wait for each batch of keys, including retries during a failover.
    """
    report, started_at = CopyReport(), time.monotonic()
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    stop_reason = None
    try:
        with (
            contextlib.closing(_open_endpoint("SOURCE", source, timeout)) as source_endpoint,
            contextlib.closing(_open_endpoint("TARGET", target, timeout)) as target_endpoint,
            _show_progress(report),
        ):
            on_failure = _print_failure if show_keys else lambda *_: None
            copier = Copier(source_endpoint, target_endpoint, report, on_failure)
            copier.copy_data(replace)
            if verify:
                copier.verify_data()
        exit_status = _EXIT_COMPLETE if report.is_complete else _EXIT_INCOMPLETE
    except (Error, TransferError) as error:
        stop_reason, exit_status = str(error), _EXIT_STOPPED
    except KeyboardInterrupt:
        stop_reason, exit_status = "interrupted: run it again to finish", _EXIT_INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    is_file_discarded = not _is_url(target) and report.verified_count is None
    if not stop_reason or (_count_processed_keys(report) and not is_file_discarded):
        print(*_format_summary(report, time.monotonic() - started_at, show_keys), sep="\n")
    if stop_reason:
        print(f"keyrail copy: {stop_reason}", file=sys.stderr)
    sys.exit(exit_status)


def _is_url(text: str) -> bool:
    return "://" in text


def _open_endpoint(name: str, text: str, timeout: float) -> Endpoint:
    if _is_url(text):
        try:
            return ServerEndpoint(text, timeout)
        except ConfigError as error:
            raise TransferError(f"{name}: {error.reason}") from None
    if not text.strip() or _MISTYPED_URL.fullmatch(text.strip()):
        raise TransferError(
            f"{name} must be a URL, such as redis://HOST:PORT, or a file; for a file whose name "
            "looks like an address, start with ./"
        )
    return FileEndpoint(Path(text).expanduser())


def _print_failure(db_index: int, failure: KeyFailure) -> None:
    print(f"db{db_index} {repr(failure.key).removeprefix('b')}: {failure.reason}")


def _count_processed_keys(report: CopyReport) -> int:
    """Return the progress of the current phase: copying or verification."""
    if report.verified_count is not None:
        return report.verified_count + sum(list(report.mismatch_counts.values()))
    return report.copied_count + report.unchanged_count + sum(list(report.failure_counts.values()))


@contextlib.contextmanager
def _show_progress(report: CopyReport) -> Iterator[None]:
    """Draw a progress bar of `report` during the block, if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    from rich import console, live, progress  # slow to import, and useless in a script

    bar = progress.Progress(
        "{task.description}",
        progress.BarColumn(),
        "{task.completed:,} of {task.total:,} keys",
        progress.TimeRemainingColumn(),
    )
    task_id = bar.add_task("", total=0)

    def render_bar() -> console.RenderableType:
        description = "Copying" if report.verified_count is None else "Verifying"
        if description != bar.tasks[0].description:
            bar.reset(task_id, description=description)
        bar.update(task_id, total=report.source_key_count, completed=_count_processed_keys(report))
        return bar.get_renderable()

    with live.Live(
        console=console.Console(stderr=True),
        get_renderable=render_bar,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ):
        yield


def _format_summary(report: CopyReport, seconds: float, are_keys_shown: bool) -> Iterator[str]:
    libraries = _format_count(report.library_count, "function library", "function libraries")
    library_text = f" and {libraries}" if report.library_count else ""
    yield f"Copied {_format_count(report.copied_count)}{library_text} in {seconds:.1f} s."
    if report.unchanged_count:
        yield f"Already on the target, and equal: {_format_count(report.unchanged_count)}."
    for reason, count in report.failure_counts.most_common():
        yield f"Not copied: {_format_count(count)}: {reason}"
    if report.verified_count is not None:
        yield f"Verified as equal: {_format_count(report.verified_count)}."
    for reason, count in report.mismatch_counts.most_common():
        yield f"Failed verification: {_format_count(count)}: {reason}"
    yield from (f"Error: {error}" for error in report.errors)
    yield from (f"Note: {note}" for note in report.notes)
    if (report.failure_counts or report.mismatch_counts) and not are_keys_shown:
        yield "Pass --show-keys to list these keys."


def _format_count(count: int, singular: str = "key", plural: str = "keys") -> str:
    return f"{count:,} {singular if count == 1 else plural}"
