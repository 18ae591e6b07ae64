"""Evaluate the configuration checks on the `NodeInfo` of one node."""

from collections.abc import Iterator

from keyrail.catalog.capabilities import OLDEST_SUPPORTED_VERSION, parse_version
from keyrail.client import (
    CONFIRMATION_OPT_OUT_HINT,
    ConnectionTarget,
    get_certificate_remedy,
    parse_attached_replicas,
)
from keyrail.doctor.gateway_checks import check_postgresql
from keyrail.doctor.node_info import NodeInfo
from keyrail.doctor.report import Check
from keyrail.errors import AuthError

_DANGEROUS_COMMANDS = (
    "FLUSHALL",
    "FLUSHDB",
    "CONFIG SET",
    "SHUTDOWN",
    "DEBUG",
    "KEYS",
)  # worst first
_ACL_COMMAND = "keyrail acl --namespace NAME"
_SAME_ACCOUNTS_FIX = "give every data node the same accounts and passwords"
_EFFECT_OF_MISSING_COMMAND = {
    "HELLO": "keyrail uses AUTH and RESP2",
    "CLIENT": "the cache's local tier stays off, and connections have no name",
    "INFO": "the cache cannot detect a restart from an older snapshot",
}
_PROXY_LIMITS = (
    "the server is a proxy, such as Envoy: keyrail refuses WATCH, blocking commands and "
    "subscriptions, and across shards the keys of a script or transaction must share a hash tag"
)


def run_checks(node: NodeInfo, target: ConnectionTarget, is_replicated: bool) -> Iterator[Check]:
    topology = target.topology
    if node.error:
        is_refused = isinstance(node.error, AuthError)
        fix = (
            _SAME_ACCOUNTS_FIX
            if is_refused
            else "restart the node, or remove it from the deployment"
        )
        if target.tls:
            fix = get_certificate_remedy(node.error.reason) or fix
        yield Check("reachable", "finding", node.error.reason, fix)
        return
    if topology == "standalone" and node.mode in ("cluster", "sentinel") and not node.is_proxy:
        detail = f"the URL names one server, but this one is in {node.mode} mode"
        yield Check("url", "finding", detail, f"use a redis+{node.mode}:// URL")
        return
    yield _check_version(node)
    yield _check_eviction_policy(node)
    yield _check_default_user(node)
    yield from _check_commands(node)
    if target.tls:
        yield _check_tls(target)
    if node.server == "keyrail":
        yield _check_store(node)
        if node.info_fields.get("keyrail_role") == "owner":
            yield from check_postgresql(node.info_fields)
    if node.address.scheme != "memory":  # only this process can reach the engine
        for account, excess_commands in node.excess_commands.items():
            yield _check_account(account, excess_commands)
    for account in node.missing_accounts:
        fix = f"check its spelling, and {_SAME_ACCOUNTS_FIX}"
        yield Check("account", "finding", f"there is no account named {account}", fix)
    if is_replicated:
        yield _check_min_replicas(node)
    if node.is_primary and target.confirms_writes:
        yield _check_write_confirmation(node)
    elif node.is_primary and topology != "standalone":
        detail = "the URL has confirm_writes=false, so a failover may lose recent writes"
        yield Check("confirmation", "ok", detail)


def _check_version(node: NodeInfo) -> Check:
    if not node.version:
        return Check("version", "not_checked", "the server forbids HELLO and INFO")
    if node.server == "keyrail":
        return Check("version", "ok", f"keyrail's own server, version {node.version}")
    min_version = ".".join(map(str, OLDEST_SUPPORTED_VERSION))
    if parse_version(node.version) < OLDEST_SUPPORTED_VERSION:
        detail = f"version {node.version} is below {min_version}"
        fix = f"upgrade to Redis {min_version} or later, or to Valkey"
        return Check("version", "finding", detail, fix)
    return Check("version", "ok", f"{min_version} or later")


def _check_commands(node: NodeInfo) -> Iterator[Check]:
    """Check for missing commands. Only missing scripting is a finding: the others are optional."""
    if node.is_proxy:
        yield Check("proxy", "ok", _PROXY_LIMITS)
        return
    for name in node.missing_commands:
        if effect := _EFFECT_OF_MISSING_COMMAND.get(name):
            yield Check("commands", "ok", f"the server forbids {name}, so {effect}")
    effect = "locks are refused and the cache stores nothing"
    if "EVAL" in node.missing_commands:
        detail = f"the server has no scripting, so {effect}"
        yield Check("commands", "finding", detail, "enable EVAL, EVALSHA and SCRIPT LOAD")
    elif not node.may_run_scripts:
        yield Check("commands", "ok", f"this account may not run scripts, so with it {effect}")
    elif not node.can_list_commands:
        detail = "the server forbids COMMAND INFO, which shows whether it has scripting"
        yield Check("commands", "not_checked", detail)
    elif not node.missing_commands:
        yield Check("commands", "ok", "the server has HELLO, CLIENT, INFO and scripting")


def _check_tls(target: ConnectionTarget) -> Check:
    options = target.options
    if options.get("ssl_cert_reqs") == "none":
        detail = "the URL has ssl_cert_reqs=none, so any server can impersonate this one"
        fix = "if the service publishes its CA's certificate, use ssl_ca_certs instead"
        return Check("tls", "finding", detail, fix)
    if options.get("ssl_check_hostname") != "false":
        return Check("tls", "ok", "the certificate and its host name are verified")
    if options.keys() & {"ssl_ca_certs", "ssl_ca_path", "ssl_ca_data"}:
        return Check("tls", "ok", "any certificate from the URL's CA is accepted")
    detail = "the URL has ssl_check_hostname=false, so any public certificate is accepted"
    return Check("tls", "finding", detail, "use ssl_server_hostname=NAME instead")


def _check_store(node: NodeInfo) -> Check:
    if node.info_fields.get("rdb_last_bgsave_status") == "err":
        detail = "the last snapshot could not be saved, so a restart loses all later writes"
        return Check("store", "finding", detail, "see the cause in the server's log")
    if "rdb_last_bgsave_status" in node.info_fields:
        return Check(
            "store", "ok", "data is in memory, and a crash loses writes since the snapshot"
        )
    if node.info_fields.get("keyrail_store") != "postgresql":
        return Check("store", "ok", "data is in memory only, and is lost when the process exits")
    if node.info_fields.get("keyrail_unlogged") == "1":
        return Check("store", "ok", "data is in unlogged tables, which a PostgreSQL crash empties")
    return Check("store", "ok", "each write is committed to PostgreSQL before its reply")


def _check_eviction_policy(node: NodeInfo) -> Check:
    policy = node.info_fields.get("maxmemory_policy")
    if policy is None:
        return Check("eviction", "not_checked", "the server forbids INFO")
    if policy.startswith("allkeys"):
        condition = (
            "once maxmemory is set" if node.info_fields.get("maxmemory") == "0" else "at maxmemory"
        )
        detail = f"{policy} evicts any key {condition}, queues and streams included"
        fix = "set maxmemory-policy noeviction, or volatile-lru to evict only keys that expire"
        return Check("eviction", "finding", detail, fix)
    evicted_keys = "nothing" if policy == "noeviction" else "only keys that have a TTL"
    return Check("eviction", "ok", f"{policy} evicts {evicted_keys}")


def _check_default_user(node: NodeInfo) -> Check:
    if node.address.scheme == "memory":
        return Check("default-user", "ok", "only this process can reach the engine")
    if node.allows_anonymous_access is None:
        return Check("default-user", "not_checked", "a connection without a password got no reply")
    if node.allows_anonymous_access:
        detail = "the default user is open: anyone who can connect needs no password"
        fix = f"set requirepass, or load the ACL file from `{_ACL_COMMAND}`"
        if node.server == "keyrail":
            fix = "start `keyrail serve` with --acl-file, --password-file or KEYRAIL_PASSWORD"
        elif node.is_proxy:
            fix = "require a password at the proxy: downstream_auth_passwords in Envoy"
        return Check("default-user", "finding", detail, fix)
    return Check("default-user", "ok", "a password is needed")


def _check_account(name: str, excess_commands: list[str] | None) -> Check:
    if excess_commands is None:
        return Check("account", "not_checked", f"the server refused ACL DRYRUN for {name}")
    if excess_commands:
        examples = (
            [command for command in _DANGEROUS_COMMANDS if command in excess_commands]
            or excess_commands
        )[:4]
        detail = f"{name} has more permissions than keyrail needs: it may run {', '.join(examples)}"
        if omitted_count := len(excess_commands) - len(examples):
            detail += f" and {omitted_count} more"
        return Check("account", "finding", detail, f"connect with an account from `{_ACL_COMMAND}`")
    return Check("account", "ok", f"{name} may run nothing that keyrail does not need")


def _check_min_replicas(node: NodeInfo) -> Check:
    if node.min_replicas_settings is None:
        return Check("min-replicas", "not_checked", "the server forbids CONFIG GET")
    replica_count, max_lag = node.min_replicas_settings
    settings = f"min-replicas-to-write is {replica_count} and min-replicas-max-lag is {max_lag}"
    if replica_count and max_lag:
        return Check("min-replicas", "ok", settings)
    detail = f"{settings}, so a primary that has been replaced continues to accept writes"
    fix = "set min-replicas-to-write 1 and min-replicas-max-lag 1 on every data node"
    return Check("min-replicas", "finding", detail, fix)


def _check_write_confirmation(node: NodeInfo) -> Check:
    if node.forbidden_command:
        detail = f"the server forbids {node.forbidden_command}, so keyrail refuses writes"
        return Check(
            "confirmation",
            "finding",
            detail,
            f"allow {node.forbidden_command} or, {CONFIRMATION_OPT_OUT_HINT}",
        )
    if (replicas := parse_attached_replicas(node.info_fields)) is None:
        return Check("confirmation", "not_checked", "the server forbids INFO")
    if not replicas.online_count:
        detail = "the primary has no synced replica, so its writes are not replicated"
        return Check("confirmation", "finding", detail, "add a replica, or repair its link")
    return Check("confirmation", "ok", "writes can be confirmed by a replica")
