"""From units and their costs to one checked program per rank, with the standard library only."""
