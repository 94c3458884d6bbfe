"""The front ends, which divide a model into units and run a stage of them, and the calls that a running model can make.

A unit is the smallest piece that the planner places: a layer of a list, a node of a graph, or one call of a module's
block. `front.py` has the interface, and `choose.py` picks the implementation for a model.
"""
