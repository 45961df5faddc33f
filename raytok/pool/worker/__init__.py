"""In a worker's process: the actor, its batching and its record of crashes."""
