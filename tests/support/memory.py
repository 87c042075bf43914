import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class largest_tensor(TorchDispatchMode):
    """Records the most elements in any tensor that an operation makes, in the backward pass too."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
        return result


class saved_bytes(torch.autograd.graph.saved_tensors_hooks):
    """Records the bytes that autograd saves for backward passes, apart from the model's weights."""

    def __init__(self, model):
        weights, self._saved = {each.untyped_storage().data_ptr() for each in model.parameters()}, {}

        def keep(tensor):
            if (storage := tensor.untyped_storage()).data_ptr() not in weights:
                self._saved[storage.data_ptr()] = storage
            return tensor

        super().__init__(keep, lambda tensor: tensor)

    def __enter__(self):
        super().__enter__()
        return self

    @property
    def total(self):
        return sum(storage.nbytes() for storage in self._saved.values())
