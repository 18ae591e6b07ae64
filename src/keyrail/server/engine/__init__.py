"""Command execution without I/O: sessions, dispatch, the keyspace and its observers.

Each layer imports only the layers below it:

    engine          Engine, the interface for frontends
    dispatch        runs requests
    session         Session, the first argument of every command handler
    core            EngineCore, which owns the subsystems; handlers see it as `session.engine`
    subsystems      blocking, memory, monitor, pubsub, tracking, watches; the scripting interface
    context         EngineContext, the only part of the engine that subsystems see
    store           the interface for persistence
    session_state   SessionState, the only part of a session that subsystems see
    keyspace        Database
"""
