"""Plumbing for asyncio: cancelling, batching, and a loop behind blocking calls."""
