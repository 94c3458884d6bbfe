"""Ways to start one worker per rank, and to call them all."""
