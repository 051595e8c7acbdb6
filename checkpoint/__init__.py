"""Model folders: describing one, loading it into the host state, saving that, and keeping a run's checkpoints."""
