"""Heartbeats, which tell a slow rank from one that is stuck or gone."""
