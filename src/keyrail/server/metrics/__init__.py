"""The HTTP endpoints of `keyrail serve --metrics-port`: /metrics, /health and /ready.

They are served from threads of their own, so they answer during a long script, a slow commit or a
change of role, when the server's event loop is blocked or does not exist.

endpoint    the HTTP server
collector   reads the engine's statistics on its event loop, and converts them to metrics
"""
