"""CLIENT TRACKING and the related subcommands."""

import itertools
from collections.abc import Sequence

from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.engine.session_state import TrackingOptions
from keyrail.server.protocol.arguments import OptionReader, require_int64, require_keyword
from keyrail.server.protocol.errors import CommandError, format_argument
from keyrail.server.protocol.replies import OK, Reply, SetReply

_MODE_SWITCH_ERROR = (
    "ERR You can't switch {} before disabling tracking for this client, and then re-enabling it "
    "with a different mode."
)


@command("CLIENT TRACKING")
def client_tracking(session: Session, state: bytes, *arguments: bytes) -> Reply:
    tracking, modes = _parse_tracking_options(session, arguments)
    if require_keyword(state, b"ON", b"OFF") == b"OFF":
        session.engine.invalidation_tracker.disable_tracking(session)
        return OK
    existing_options, is_broadcast = session.tracking, b"BCAST" in modes
    if tracking.prefixes and not is_broadcast:
        raise CommandError("ERR PREFIX option requires BCAST mode to be enabled")
    if existing_options and (existing_options.mode == b"BCAST") != is_broadcast:
        raise CommandError(_MODE_SWITCH_ERROR.format("BCAST mode on/off"))
    if is_broadcast and len(modes) > 1:
        raise CommandError("ERR OPTIN and OPTOUT are not compatible with BCAST")
    if len(modes) > 1:
        raise CommandError("ERR You can't specify both OPTIN mode and OPTOUT mode")
    tracking.mode = modes.pop() if modes else b""
    if existing_options and {existing_options.mode, tracking.mode} == {b"OPTIN", b"OPTOUT"}:
        raise CommandError(_MODE_SWITCH_ERROR.format("OPTIN/OPTOUT mode"))
    if is_broadcast:
        tracking.prefixes = _merge_prefixes(
            existing_options.prefixes if existing_options else [], tracking.prefixes
        )
    session.engine.invalidation_tracker.enable_tracking(session, tracking)
    return OK


def _parse_tracking_options(
    session: Session, arguments: Sequence[bytes]
) -> tuple[TrackingOptions, set[bytes]]:
    tracking, modes = TrackingOptions(), set()
    options = OptionReader(arguments)
    for option in options:
        if option == b"REDIRECT":
            client_id = options.read_value()
            if tracking.redirect_id:
                raise CommandError("ERR A client can only redirect to a single other client")
            tracking.redirect_id = require_int64(client_id)
            if tracking.redirect_id not in session.engine.sessions:
                raise CommandError("ERR The client ID you want redirect to does not exist")
        elif option == b"PREFIX":
            tracking.prefixes.append(options.read_value())
        elif option == b"NOLOOP":
            tracking.noloop = True
        else:
            modes.add(require_keyword(option, b"BCAST", b"OPTIN", b"OPTOUT"))
    return tracking, modes


def _merge_prefixes(existing_prefixes: list[bytes], added_prefixes: list[bytes]) -> list[bytes]:
    for prefix, next_prefix in itertools.pairwise(sorted(existing_prefixes + added_prefixes)):
        if next_prefix.startswith(prefix):
            if prefix in existing_prefixes or next_prefix in existing_prefixes:
                description = "an existing"
                new_prefix, old_prefix = (
                    (next_prefix, prefix) if prefix in existing_prefixes else (prefix, next_prefix)
                )
            else:
                description = "another provided"
                new_prefix, old_prefix = sorted((prefix, next_prefix), key=added_prefixes.index)
            raise CommandError(
                f"ERR Prefix '{format_argument(new_prefix)}' overlaps with {description} prefix "
                f"'{format_argument(old_prefix)}'. Prefixes for a single client must not overlap."
            )
    return sorted({*existing_prefixes, *(added_prefixes or [b""])})


@command("CLIENT CACHING")
def client_caching(session: Session, mode_argument: bytes) -> Reply:
    if session.tracking is None:
        raise CommandError(
            "ERR CLIENT CACHING can be called only when the client is in tracking mode with OPTIN "
            "or OPTOUT mode enabled"
        )
    option = require_keyword(mode_argument, b"YES", b"NO")
    mode = b"OPTIN" if option == b"YES" else b"OPTOUT"
    if session.tracking.mode != mode:
        raise CommandError(
            f"ERR CLIENT CACHING {format_argument(option)} is only valid when tracking is "
            f"enabled in {format_argument(mode)} mode."
        )
    session.tracking.has_caching_override = True
    return OK


@command("CLIENT GETREDIR")
def client_getredir(session: Session) -> Reply:
    return session.tracking.redirect_id if session.tracking else -1


@command("CLIENT TRACKINGINFO")
def client_trackinginfo(session: Session) -> Reply:
    tracking = session.tracking or TrackingOptions()
    flags = {
        b"on" if session.tracking else b"off": True,
        tracking.mode.lower(): bool(tracking.mode),
        b"caching-yes"
        if tracking.mode == b"OPTIN"
        else b"caching-no": tracking.has_caching_override,
        b"noloop": tracking.noloop,
        b"broken_redirect": tracking.is_redirect_broken,
    }
    return {
        b"flags": SetReply(flag for flag, is_set in flags.items() if is_set),
        b"redirect": client_getredir(session),
        b"prefixes": tracking.prefixes,
    }
