"""`db.admin`: read-only diagnostics that expose no command argument, stored value or secret."""
