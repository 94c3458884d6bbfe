"""The grid of workers and its collectives: data parallelism with ZeRO, tensor parallelism, and tied weights.

Every collective is built from a transport's sends and receives, so it works under every launch and obeys `timeout`.
"""
