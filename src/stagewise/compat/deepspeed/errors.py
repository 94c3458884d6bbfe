"""The adapter's errors. Each is a `sw.ConfigError`, and also of the type that a program for DeepSpeed would catch."""

import stagewise as sw


class ConfigAssertionError(sw.ConfigError, AssertionError):
    """A mistake for which DeepSpeed fails an assertion."""


class ConfigRuntimeError(sw.ConfigError, RuntimeError):
    """A mistake for which DeepSpeed raises `RuntimeError`."""


class ConfigTypeError(sw.ConfigError, TypeError):
    """The configuration, or a value in it, has the wrong type."""


class NotCoveredError(sw.ConfigError, NotImplementedError):
    """The program asks for something that the adapter does not implement."""
