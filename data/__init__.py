"""From a user's files to token files, and from token files to batches."""
