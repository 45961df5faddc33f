"""Each job from start to end. Where its tasks run is up to a `Runner`."""
