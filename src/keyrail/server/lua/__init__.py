"""The Lua runtime for scripts and function libraries."""
