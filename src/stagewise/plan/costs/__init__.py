"""The parts of the cost model, which `forecast` combines into the time and memory of a plan."""
