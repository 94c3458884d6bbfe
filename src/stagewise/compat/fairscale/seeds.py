"""Derive seeds that follow `torch.manual_seed`, without advancing the caller's generator."""

import zlib

import torch


def seed_of(serial: int) -> int:
    """Hash the CPU generator's state with `serial`, which tells apart the seeds that come from one state."""
    return zlib.crc32(torch.get_rng_state().numpy().tobytes() + str(serial).encode())
