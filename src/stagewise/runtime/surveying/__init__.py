"""Find out what the planner must know: the model's units with their costs, and the ranks' speeds and memory."""
