"""Say when glibc gives freed memory back to the system. With another C library, these calls do nothing."""

import ctypes
import os

SETTINGS = {"MALLOC_MMAP_THRESHOLD_": (-3, 2**25), "MALLOC_TRIM_THRESHOLD_": (-1, 2**30)}
"""The parameter and the value for `mallopt`, by the environment variable with which a user can set another value."""


def keep_memory() -> None:
    """Keep a step's activations mapped once they are freed. Otherwise each page costs a fault in the next step."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for variable, setting in SETTINGS.items():
            if variable not in os.environ:
                mallopt(*setting)


def return_memory() -> None:
    """Return freed memory to the system now, or a process would seem to hold weights that it has given up."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
