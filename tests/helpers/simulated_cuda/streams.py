"""The stream and event classes of `torch.cuda`, built on torch's generic ones."""

import torch

_CUDA = 1  # the number of the device type


class Stream(torch.Stream):
    """Stands in for `torch.cuda.Stream`."""

    def __new__(cls, device=None, priority=0, **fields):
        if fields:
            return super().__new__(cls, **fields)
        with torch.cuda.device(device):
            return super().__new__(cls, torch.device("cuda", torch.cuda.current_device()), priority=priority)

    @property
    def cuda_stream(self):
        return self.stream_id

    def record_event(self, event=None):
        if event is None:
            event = Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


class Event(torch.Event):
    """Stands in for `torch.cuda.Event`. Its times are the host's.

    It holds a generic event, since some methods of `torch.Event` refuse a subclass. A generic `torch.Stream` looks
    only at the base class, which is never recorded, so its `wait_event` does not wait for this event.
    """

    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        event = super().__new__(cls, "cuda")
        event._generic = torch.Event("cuda", enable_timing=enable_timing)
        return event

    def record(self, stream=None):
        self._generic.record(_generic_stream(stream))

    def wait(self, stream=None):
        self._generic.wait(_generic_stream(stream))

    def query(self):
        return self._generic.query()

    def synchronize(self):
        self._generic.synchronize()

    def elapsed_time(self, end_event):
        return self._generic.elapsed_time(end_event._generic)


def current_stream_fields(device):
    """Return the id, device index and device type of a device's current stream."""
    return torch._C._accelerator_getStream(device).stream_id, device, _CUDA


def default_stream_fields(device):
    """Return the id, device index and device type of a device's default stream."""
    return 0, device, _CUDA


def _generic_stream(stream):
    """Return the stream, or else the current one, as a plain `torch.Stream`."""
    if stream is None:
        return torch.accelerator.current_stream()
    return torch.Stream(stream_id=stream.stream_id, device_index=stream.device_index, device_type=_CUDA)
