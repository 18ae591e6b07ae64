"""`db.search`: indexes over hashes and JSON documents."""
