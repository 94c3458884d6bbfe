"""`MultiProcessPipe`, `AsyncPipe` and `AMPnetPipe`, in which every process runs the program and holds one stage.

Start with `pipes`. It cuts the model with `layout`, hands the partitions to `sw.Pipeline` through `driver`, and
runs each forward and backward through `calls`.
"""
