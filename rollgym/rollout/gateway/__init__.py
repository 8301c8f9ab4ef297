"""The HTTP endpoint through which an existing agent calls the policy."""
