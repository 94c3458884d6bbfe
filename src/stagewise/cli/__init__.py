"""The `stagewise` command.

It uses only the public API, and the helpers in `errors`, `private` and `utils`. Its help and its launcher must start at
once, so a module that needs torch is imported only when a subcommand runs.
"""
