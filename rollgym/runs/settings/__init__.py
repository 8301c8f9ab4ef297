"""run.json: what decides a run's results, and which changes a resume allows."""
