"""What stream.py is made of: the host state, the device's buffers, and the threads that copy between them."""
