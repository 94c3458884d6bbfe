"""Mistakes are `sw.ConfigError`s, and also of the type that a program written for DeepSpeed expects to catch."""

import stagewise as sw


class ConfigAssertionError(sw.ConfigError, AssertionError):
    pass


class ConfigRuntimeError(sw.ConfigError, RuntimeError):
    pass


class ConfigTypeError(sw.ConfigError, TypeError):
    pass


class NotCoveredError(sw.ConfigError, NotImplementedError):
    pass
