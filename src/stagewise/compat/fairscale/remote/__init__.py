"""`DistributedPipeline`, in which one process drives `RemoteModule`s on other processes through PyTorch's RPC.

The program's modules, gradients and optimizer all live in RPC, so this part does not use `sw.Pipeline`.
`graph` describes the model, and `trace` derives that description from a module. `pipeline` runs in the driving process,
and `partition` runs on the RPC workers.
"""
