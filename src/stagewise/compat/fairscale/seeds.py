"""Seeds that follow `torch.manual_seed`, without a draw from the caller's generator."""

import zlib

import torch


def seed_of(serial: int) -> int:
    return zlib.crc32(torch.get_rng_state().numpy().tobytes() + str(serial).encode())
