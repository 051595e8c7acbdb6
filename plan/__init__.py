"""Memory, time and advice for a run, worked out before anything is allocated."""
