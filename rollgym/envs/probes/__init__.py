"""Wrong and respelled answers, which `rollgym probe` tries on a reward."""
