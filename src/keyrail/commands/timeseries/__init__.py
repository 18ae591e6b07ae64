"""`db.timeseries`: time series. Timestamps are milliseconds since the Unix epoch."""
