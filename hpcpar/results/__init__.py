"""What a run leaves behind: its directory, its journal and `metrics.h5`."""
