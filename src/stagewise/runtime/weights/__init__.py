"""Weights that move during a pass, as under ZeRO and weight stashing."""
