"""The cache's data on the server: the commands that read and write it, and outage handling."""
