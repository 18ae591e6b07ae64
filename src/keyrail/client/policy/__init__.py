"""Access control: the policy, the guard that enforces it, permits and ACL files."""
