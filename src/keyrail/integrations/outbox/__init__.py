"""The application's side of the transactional outbox. `server/postgres/outbox` has the protocol.

batch         `keyrail.outbox`: check and encode commands, and write them when the block ends
connections   run its two statements through psycopg, SQLAlchemy or Django
cache_check   verify that an invalidated cache is stored where the outbox is applied
"""

from keyrail.integrations.outbox.batch import Outbox, outbox

__all__ = ["Outbox", "outbox"]
