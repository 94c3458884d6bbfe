"""Make a first plan at start-up, and a measured one once there is a batch."""
