"""The adapter's AINL manifest, and the AINL security profiles that allow the adapter."""

from types import MappingProxyType

from keyrail.adapter.settings import read_variable
from keyrail.errors import ConfigError, PolicyError

MANIFEST = MappingProxyType(
    {
        "name": "redis",
        "privilege_tier": "network",
        "destructive": True,
        "network_facing": True,
        "sandbox_safe": False,
        "async_capable": True,
    }
)
"""The adapter's name and privileges, as a read-only mapping in the form of an AINL manifest."""

IS_ADAPTER_ALLOWED_BY_PROFILE = {
    "consumer_secure_default": True,
    "local_minimal": False,
    "operator_full": True,
    "ptc_sandbox_plus": False,
    "sandbox_compute_and_store": False,
    "sandbox_network_restricted": True,
}


def resolve_profile(profile_name: str | None) -> str | None:
    """Return `profile_name`, or AINL_SECURITY_PROFILE if it is None.

    Raises ConfigError if the profile is unknown.
    """
    profile = read_variable("AINL_SECURITY_PROFILE") if profile_name is None else profile_name
    if profile is not None and profile not in IS_ADAPTER_ALLOWED_BY_PROFILE:
        known_profiles = ", ".join(IS_ADAPTER_ALLOWED_BY_PROFILE)
        raise ConfigError(
            f"unknown security profile {profile!r}; valid profiles are {known_profiles}"
        )
    return profile


def check_profile_allows_adapter(profile_name: str | None) -> None:
    """Raise PolicyError if the security profile in effect forbids the adapter."""
    if (profile := resolve_profile(profile_name)) and not IS_ADAPTER_ALLOWED_BY_PROFILE[profile]:
        raise PolicyError(f"the redis adapter is forbidden under the security profile {profile}")
