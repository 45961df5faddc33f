"""An output folder: its lock, its manifest, and what is done with a finished one."""
