"""A stream consumer with at-least-once delivery.

consumers  the objects that users hold
delivery   one delivered entry, and its acknowledgement
member     fetches entries for one member of a group, and survives outages
group      the commands and scripts that change the group's pending entries

The group's pending entries list is the only state. An entry is in it from its first delivery until
it is acknowledged, and any member may claim it once it has been idle for `claim_after`:

- A heartbeat resets the idle time, so the entry of a live member is not claimed.
- `nack` sets the idle time to `claim_after` minus the backoff, so the entry is claimed that soon.
- A member that dies, or never receives a reply, sends no heartbeat for the entry.

A delivery owns its entry while the list has its member's name and its delivery count. An entry is
added to the dead-letter stream before it is acknowledged, so a crash in between can duplicate it
there, but cannot lose it. These are two commands because the streams may be on different nodes.
"""
