"""The front end for any module, with its own `forward`: journalled replay. docs/architecture.md explains it."""
