"""`stagewise launch`: torchrun on each host of a hostfile, over ssh, and nothing left running afterwards."""

from stagewise.cli.launch.flags import SETTINGS, command

__all__ = ["SETTINGS", "command"]
