"""Read and check a DeepSpeed configuration."""
