"""`stagewise launch`, which runs torchrun on each host of a hostfile over ssh, and leaves nothing running afterwards.

    launcher (flags.py, job.py) --ssh--> keeper (keeper.py) --fork--> torchrun (torchrun.py) --> the script's processes

The launcher sends each keeper its environment variables and its `Orders` on standard input, and then heartbeats.
"""

from stagewise.cli.launch.flags import SETTINGS, command

__all__ = ["SETTINGS", "command"]
