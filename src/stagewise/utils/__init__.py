"""Helpers for files, locks, polling and network addresses, which know nothing of pipelines.

The core, the compatibility adapters and the command may all use them.
"""
