"""Run folders: writing, resuming, summarising and auditing them."""
