"""Checkpoints and Hugging Face model folders on disk. Each rank reads and writes only the tensors that it stores."""
