"""A device that computes on the CPU, but keeps CUDA's rules on mixing devices.

It finds a tensor left on the wrong device, and a wait for the device. It says nothing of CUDA's
kernels, number formats or speed. `python stand_in.py ARGUMENTS` runs `partco ARGUMENTS` on it.
"""

import json
import sys
import traceback
from pathlib import Path

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from partco_lightning.cli import main
from partco_lightning.methods.host import Host

_setup_privateuseone_for_python_backend("second")
torch.second.get_rng_state = torch.second.set_rng_state = lambda *_: None
torch.second.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.half]
DEVICE, aten = torch.device("second", 0), torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
READING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.bincount, aten._unique2}
waits = []  # the line of our code at which each happened


def note_wait():
    ours = [f for f in traceback.extract_stack() if "partco_lightning" in Path(f.filename).parts]
    waits.append(f"{Path(ours[-1].filename).name}: {ours[-1].line}" if ours else "elsewhere")


class There(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = (values.shape, values.stride(), values.storage_offset())
        with torch.inference_mode(values.is_inference()):
            there = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        there.held = values
        return there

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"There({self.held})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, op.overloadpacket
        if kind is aten.to:  # it arrives whole in inference mode
            return op.decompose(*args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        strays = [x for x in tensors if not isinstance(x, There) and x.ndim]
        if kind in INDEXING and isinstance(args[0], There):
            indices = [x for x in args[1] if x is not None]
            if strays or any(x.dtype == torch.bool for x in indices):
                note_wait()
            strays = [x for x in strays if not any(x is index for index in indices)]
        if strays and kind is not aten.copy_:
            raise RuntimeError(f"{op} got tensors on two devices")
        leaves = kwargs.get("device", DEVICE) not in (None, DEVICE, torch.device("second"))
        if kind in READING or leaves or strays:
            note_wait()
        plain_args, plain_kwargs = tree_map_only(There, lambda x: x.held, (args, kwargs))
        result = op(*plain_args, **plain_kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
        if leaves or (kind is aten.copy_ and not isinstance(args[0], There)):
            return result
        if isinstance(kwargs.get("out"), There):
            kwargs["out"].data = There(result)
            return kwargs["out"]
        if kind is aten.resize_:
            args[0].data = There(result)
            return args[0]
        result = tree_map_only(torch.Tensor, There, result)
        return return_and_correct_aliasing(op, args, kwargs, result)


def made_here(op):
    def make(*args, **kwargs):
        return There(op(*args, **kwargs | {"device": "cpu"}))

    return make


def copy_literal(source, to, non_blocking=False):
    """`torch.tensor` goes round the subclass."""
    note_wait()
    to.held.copy_(source)
    return to


LIBRARY = torch.library.Library("aten", "IMPL")
for maker in (aten.empty.memory_format, aten.empty_strided.default):
    LIBRARY.impl(maker, made_here(maker), "PrivateUse1")
LIBRARY.impl("_copy_from", copy_literal, "PrivateUse1")


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")


torch.Generator = Generator
SingleDeviceStrategy.root_device = property(lambda _: DEVICE)
CPUAccelerator.setup_device = lambda *_: None

steps = []  # for each training step, its waits
start, end = Host.on_train_batch_start, Host.on_train_batch_end
Host.on_train_batch_start = lambda *args: (waits.clear(), start(*args))[1]
Host.on_train_batch_end = lambda *args: (steps.append(sorted(set(waits))), end(*args))[1]
main(sys.argv[1:])
Path("waits.json").write_text(json.dumps(steps))
