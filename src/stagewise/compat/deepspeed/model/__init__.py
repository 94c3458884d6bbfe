"""`PipelineModule`, its layer specifications, and the methods that partition its layers."""
