"""Weights that move during a pass: ZeRO-2 and ZeRO-3, and the weight stashing of asynchronous schedules."""
