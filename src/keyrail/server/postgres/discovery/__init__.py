"""Let Sentinel clients find the owner. The SQL is in formats/2/9_gateways.sql.

Each gateway registers its address in PostgreSQL, and reads the others' in the same call: a standby
at each election attempt, and the owner after each lease renewal. On its own port it then answers as
a sentinel that monitors one primary, the owner, without replicas. The configuration epoch is the
owner's epoch.

An answer can be out of date, which costs a client only a retry: the lease still decides which
gateway serves, and the others refuse every data command.

directory   register this gateway, and keep the latest list of gateways
sentinel    the SENTINEL command and the +switch-master event
"""
