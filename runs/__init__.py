"""One run: starting it, resuming it, saving it, and reporting on it."""
