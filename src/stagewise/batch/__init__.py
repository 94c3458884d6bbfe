"""Represent a call's arguments, list the ways to cut them into microbatches, cut them, and join them again."""
