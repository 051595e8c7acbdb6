"""What makes a run outlive its process: its folder, its health, and what resuming has to check."""
