"""A conversation that keeps the ids that were sampled, from turn to turn."""
