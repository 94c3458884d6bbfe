"""Find what the caller has changed in a model or its loss between calls, so that the workers' copies can follow.

`original.Original` is the entry point. It uses `watch` to find changed values, `weights` to watch the parameters, and
`uses` to tell the caller's changes from those that a forward makes. `holders` gives each value a path.
"""
