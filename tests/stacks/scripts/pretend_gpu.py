"""CPU tensors that claim to be on a GPU, and refuse every call that would wait for one.

A copy to the host holds garbage until its event has happened, which takes `stream.lag` looks at it.
"""

import types

import torch

CUDA = torch.device("cuda", 0)
WAITS = {
    "item", "cpu", "numpy", "tolist", "nonzero", "__bool__", "__int__", "__float__", "__index__",
    "__array__", "__repr__", "__format__", "__iter__",
}  # fmt: skip
PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}


class Waited(BaseException):
    """No `except Exception` hides it."""


class Event:
    def __init__(self, copies):
        self.copies, self.looks_left = copies, stream.lag

    def query(self):
        if stream.error:
            raise RuntimeError(stream.error)
        self.looks_left -= 1
        if self.looks_left < 0:
            for target, values in self.copies:
                target.numpy()[:] = values.numpy()  # also outside of `inference_mode`
        return self.looks_left < 0


def record_event():
    copies, stream.copies = stream.copies, []
    return Event(copies)


stream = types.SimpleNamespace(record_event=record_event)


def install(replace=setattr):
    """Makes `stream` PyTorch's current one, and returns it."""
    vars(stream).update(lag=1, error=None, copies=[], calls=[])
    replace(torch.cuda, "current_stream", lambda device=None: stream)
    replace(torch.cuda, "is_current_stream_capturing", lambda: False)
    return stream


class OnGpu(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, kinds, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name == "__get__" and function.__self__.__name__ in PROPERTIES:
            return PROPERTIES[function.__self__.__name__]
        if name in WAITS or (name == "to" and not kwargs.get("non_blocking")):
            raise Waited(name)
        stream.calls.append(name)
        if name == "to":
            values = on_host(args[0]).clone()
            stream.copies.append((torch.full_like(values, 255), values))
            return stream.copies[-1][0]
        return super().__torch_function__(function, kinds, args, kwargs)


def on_gpu(value):
    """Returns tensors that share the memory of these."""
    if isinstance(value, dict):
        return {key: on_gpu(part) for key, part in value.items()}
    return value.as_subclass(OnGpu)


def on_host(tensor):
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(torch.Tensor)
