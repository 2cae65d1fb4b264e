"""Stand-ins for CUDA graphs on the CPU. They see a step as the ATen calls that it makes."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

# On a GPU these wait for the device, or copy from the host, though no tag of theirs says so.
WAITING = {
    aten.lift_fresh,  # torch.tensor(...), and indexing with a list
    aten._linalg_check_errors,  # inv, solve and cholesky without _ex
    aten._linalg_eigh,
    aten._linalg_svd,
    aten.linalg_eig,
    aten.linalg_lstsq,
    aten.linalg_matrix_exp,
    aten.linalg_pinv,
    aten.cholesky_solve,
    aten.cholesky_inverse,
}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def waits(op, args, kwargs):
    if op.overloadpacket in INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if op is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return op.overloadpacket in WAITING or not tags.isdisjoint(op.tags)


class Watch(TorchDispatchMode):
    """Lists the calls that a CUDA graph could not hold."""

    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if waits(op, args, kwargs or {}):
            self.waits.append(op)
        return op(*args, **kwargs or {})


class Tape(TorchDispatchMode):
    """Records calls with their very tensors and numbers. Like a capture, it leaves every tensor as it was."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if waits(op, args, kwargs):
            raise RuntimeError(f"{op} waits for the device")
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        for n, formal in enumerate(op._schema.arguments):
            if formal.alias_info and formal.alias_info.is_write:
                written = tree_leaves(args[n] if n < len(args) else kwargs[formal.name])
                self.overwritten += [(x.detach(), x.clone()) for x in written]
        result = op(*args, **kwargs)
        fresh = [] if op._schema.is_mutable else tree_leaves(result)
        # Aliases, since a tensor's shape may yet be changed in place.
        self.calls.append((op, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, fresh))))
        return result

    def record(self, work):
        with torch.random.fork_rng([]):
            try:
                with self:
                    work()
            finally:
                for tensor, before in reversed(self.overwritten):
                    tensor.copy_(before)

    def replay(self):
        for op, args, kwargs, fresh in self.calls:
            result = op(*args, **kwargs)
            for kept, new in zip(
                fresh, result if isinstance(result, tuple | list) else [result], strict=False
            ):
                if kept is not None:
                    kept.copy_(new)


class TapeRecorder:
    def __init__(self):
        self.captured = []

    def warm_up(self, work):
        with Watch():  # Under any mode, sparse_attn takes the plain layers that a tape can see.
            work()

    def capture(self, work):
        tape = Tape()
        tape.record(work)
        self.captured.append(work)
        return tape.replay
