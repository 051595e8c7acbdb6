"""The parts of the engine that stream.py and replay.py leave out, so that the schedule reads on its own."""
