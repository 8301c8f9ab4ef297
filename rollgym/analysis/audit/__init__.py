"""Checks that stored tokens, masks and log-probs are what the model saw and sampled."""
