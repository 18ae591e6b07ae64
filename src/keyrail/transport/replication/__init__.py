"""Write confirmation: report a write as done only when every promotable replica has it.

Replication is asynchronous, so a failover can discard a write that the primary acknowledged. To
prevent that, each group of writes is followed by WAIT on the same connection, and its replies are
returned only once WAIT has succeeded.

    write_confirmer  runs that sequence for one primary, and refreshes the replica count
    replica_count    decides how many replicas WAIT must ask for
    wait_request     builds WAIT and the commands around it, and interprets their replies
    info             reads the primary's own list of replicas from INFO

A primary cannot tell a failed replica from its own replacement. So Sentinel and Cluster each supply
a `ReplicaStatusProvider`, which reports what the other nodes see.

There are two ways to fail, both `Unconfirmed`. If confirmation is known to be impossible, the write
is not sent, and its outcome is `not_run`. If too few replicas acknowledge it, the outcome is
`unknown`.
"""
