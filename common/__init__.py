"""What every other folder needs: errors, options, the host and the GPU, and the Hugging Face hub."""
