"""One interface for moving parcels between ranks, and its three forms: inline, shared memory, torch.distributed."""
