"""MkDocs hooks, which build a site from pages that are written for a repository browser."""
