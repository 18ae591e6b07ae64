"""Read values from PostgreSQL, at a cost in proportion to what a command uses.

A value up to the page size is loaded whole, with the other cold keys of its group. A larger one is
opened without its elements (`values.base` describes paged and partial values).

A command that needs many pages is *deferred*: it is aborted before it has changed anything, the
pages are loaded one at a time between other clients' groups, and then it is run again. A script or
a transaction cannot be restarted, so it waits for the same pages synchronously. Only early replies
are sent meanwhile (see `early_replies`).

Every query runs on the store's connection, so it sees the rows that the open transaction has sent.
Changes that have not been sent are in memory, and take precedence over the rows.

loader      opens the value of a key
source      reads more elements of an open value
scheduler   runs deferred loads
deallocator frees a large unloaded value in steps
reader      the queries, and the size of a page
"""
