"""Weights that move during a pass: ZeRO-3's, offloaded frozen ones, and those that asynchronous schedules stash."""
