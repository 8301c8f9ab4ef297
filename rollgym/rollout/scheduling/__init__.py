"""Decides which episodes take turns now, so that their contexts stay in the servers' KV caches."""
