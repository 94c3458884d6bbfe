"""The job's processes: how they are numbered, grouped and started."""
