"""Private names of torch."""

import torch

# The module whose functions convert, save and load a model's tensors.
MODULE_INTERNALS = "torch.nn.modules.module"

without_subclasses = torch._C.DisableTorchFunctionSubclass


def backward_pass() -> int | None:
    """An id for the backward pass that this thread is running, if any. A reentrant checkpoint runs its own."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def after_backward_pass(callback: object) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)  # type: ignore[arg-type]


def keep_full_shape_for_gradients(param: torch.Tensor, shape: torch.Size) -> object:
    """The node that accumulates into `param.grad`. While it lives, autograd expects `shape`, whatever `param` holds."""
    data = param.data
    with torch.inference_mode(False), torch.enable_grad():
        param.data = data.new_empty(()).expand(shape)
        node = param.expand_as(param).grad_fn.next_functions[0][0]  # type: ignore[union-attr]
        param.data = data
    return node
