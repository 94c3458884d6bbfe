"""DeepSpeed's optimizers and schedulers, and the code that builds them from a configuration."""
