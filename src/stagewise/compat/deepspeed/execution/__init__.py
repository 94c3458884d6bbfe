"""Run a `PipelineModule` on a `sw.Pipeline`."""
