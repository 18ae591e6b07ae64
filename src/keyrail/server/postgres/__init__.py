"""The PostgreSQL store. It requires the `postgres` extra.

A *gateway* is one `keyrail serve` process. Of the gateways that share a schema, the *owner* holds
the lease and serves clients, and the others are *standbys*. An *epoch* is one period of ownership.
A *group* is the requests whose changes are committed in one transaction.

service, role                   alternate between the two roles on one listening socket
standby, election               refuse commands, and try to acquire the lease
refusals                        the error reply to a request that did not run
owner, group_commit             execute requests in groups, and reply after each group's commit
commit_scheduler                decide when to commit
early_replies                   answer PING and reads of committed data without waiting for a commit
store, changes                  convert the engine's changes to rows
loading                         read values, and large ones in parts
lease, watchdog                 renew the lease, also while a command holds the GIL
outbox/                         run the commands that SQL transactions have enqueued
discovery/                      answer SENTINEL with the owner's address
schema, cron                    create and migrate the schema; schedule the pg_cron expiry job
settings_monitor                read PostgreSQL's durability settings, for INFO
config, connection, statements  connection parameters, the libpq connection, SQL encoding
"""
