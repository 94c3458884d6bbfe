"""Plan a model that cannot run here, from its shapes, its counted operations and a description of the device."""
