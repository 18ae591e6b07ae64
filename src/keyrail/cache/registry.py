"""The regions of one cache, and how a cache is pickled with its functions.

joblib, Dask and Ray pickle a script's functions by value, together with the objects that they refer
to. A cached function refers to its registry, which is pickled as the cache's arguments. The worker
builds one cache from them, and reuses it for later tasks.
"""

import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from keyrail.cache.config import CacheConfig
from keyrail.cache.core import CacheCore
from keyrail.cache.outcomes import Stats
from keyrail.cache.policy import CachePolicy
from keyrail.cache.region_state import RegionState
from keyrail.cache.serializers import SerializerFactory, ValueSerializer
from keyrail.client import AsyncClient, Client, get_core, restore_core
from keyrail.errors import ConfigError
from keyrail.serialization.inspection import get_main_module_name, set_main_module_name

_registries_by_id: "WeakValueDictionary[uuid.UUID, RegionRegistry]" = WeakValueDictionary()
_restored_registries: "list[RegionRegistry]" = []  # keeps a worker's connections between tasks


class RegionRegistry:
    def __init__(self, config: CacheConfig, registry_id: uuid.UUID | None = None) -> None:
        self.core = CacheCore(config)
        self.serializers = SerializerFactory(config.secret, config.pickle)
        self.tag_templates: set[str] = set()
        """The tag templates that have fields. `invalidate_tag` rejects them as tags."""
        self._config = config
        self._regions: dict[str, tuple[RegionState, object]] = {}
        self._id = registry_id or uuid.uuid4()
        _registries_by_id[self._id] = self

    def get_or_create_region(
        self,
        name: str,
        policy: CachePolicy,
        create_serializer: Callable[[], ValueSerializer],
        definition: object,
        get_signature_text: Callable[[], str] | None = None,
    ) -> RegionState:
        """Return the state of the region `name`, creating it unless it is already defined.

        An equal `policy` and `definition` return the same object, so that the region's limits apply
        across repeated definitions.
        """
        if not (name and isinstance(name, str)):
            actual_value = "an empty str" if isinstance(name, str) else type(name).__name__
            raise ConfigError(f"the region name must be a non-empty str, not {actual_value}")
        region, previous_definition = self._regions.get(name, (None, None))
        if region is None or previous_definition != (policy, definition):
            create_serializer()  # rejects a type that cannot be stored, before the first call
            region = RegionState(
                self.core,
                name,
                policy,
                create_serializer,
                get_signature_text=get_signature_text,
            )
            self._regions[name] = region, (policy, definition)
        return region

    def get_stats(self) -> dict[str, Stats]:
        return {name: region.get_stats() for name, (region, _) in list(self._regions.items())}

    def __reduce__(self) -> tuple[Any, ...]:
        config, client_arguments = self._config, None
        if self.core.is_embedded:
            # The worker's own engine would keep values that this process has invalidated.
            config = replace(config, target=None, enabled=False, connection_options={})
        elif isinstance(config.target, Client | AsyncClient):
            client = get_core(config.target)
            namespace = client.guard.scope.prefix or None
            client_arguments = (
                client.guard.policy,
                namespace,
                client.router.settings,
                client.observer,
            )
            config = replace(config, target=None)
        return _restore_registry, (self._id, config, client_arguments, get_main_module_name())


def _restore_registry(
    registry_id: uuid.UUID, config: CacheConfig, client_arguments: Any, main_module_name: str
) -> RegionRegistry:
    if (registry := _registries_by_id.get(registry_id)) is None:
        set_main_module_name(main_module_name)  # key names contain the names of a script's classes
        if client_arguments is not None:
            config = replace(config, target=Client(restore_core(*client_arguments)))
        _restored_registries.append(registry := RegionRegistry(config, registry_id))
    return registry
