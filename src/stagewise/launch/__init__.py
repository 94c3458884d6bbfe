"""The ways to start a pipeline's workers and to call them all: inline, local processes, torchrun and Ray.

`base.Launch` is the interface, and `choose` picks an implementation from the user's options.
"""
