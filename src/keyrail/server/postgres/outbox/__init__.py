"""The gateway's side of the transactional outbox. The SQL is in formats/2/8_outbox.sql.

1. `enqueue` inserts a row for each command, in the application's transaction. As that transaction
   commits, a deferred trigger adds one row with the next `commit_order`.
2. `reader` reads the visible transactions in that order, on a thread with its own connection.
3. `relay` runs each transaction's commands together, on the owner's event loop.
4. The owner's next commit stores their effects and deletes their rows.

Step 4 is one PostgreSQL transaction, fenced by the epoch. After any failure, either the effects are
stored and the rows are gone, or the effects are lost with the old owner's memory and the next owner
reads the rows again. No client saw those effects, so each command takes effect exactly once.

The reader reads whatever rows exist, also below the highest `commit_order` that it has seen. So a
transaction that commits late is not skipped, and one that is still open is invisible and delays
nothing. The trigger runs while the transaction holds its locks, so transactions that wait for each
other are applied in commit order.

attempts        set aside a transaction that keeps ending the epoch or the process
catalog         the table of commands that `enqueue` accepts
reader          LISTEN or poll, and read a batch of transactions
unread_ranges   the parts of the index that the reader must scan
relay           run a batch, and record its failures
"""
