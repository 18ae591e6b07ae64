"""`db.json`: JSON documents."""
