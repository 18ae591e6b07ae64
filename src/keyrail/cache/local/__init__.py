"""The in-process tier, which the server keeps coherent through CLIENT TRACKING."""
