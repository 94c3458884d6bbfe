"""Turn a model's units and their costs into one checked program for each rank, using only the standard library.

`plan.Plan` and `schedule.Schedule` are the places to start. `planner/` chooses a plan, `forecast` predicts its time
and memory, and `programs/` lowers it to the instructions that the executor runs. Throughout this package, a "rank"
is a pipeline rank.
"""
