"""accelerate's device hook, extended to follow its module's weights and to bring masks and caches along."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from accelerate import hooks
from torch import nn

from zero3_shim.fixes.device_map import offload
from zero3_shim.fixes.device_map.tensors import as_device, first_tensor, send, weights_of, working_device
from zero3_shim.upstream.dispatch import device_hook
from zero3_shim.upstream.dispatch_cache import is_cache, move_cache
from zero3_shim.upstream.dispatch_quantised import bring_quantisation_state


# PEFT and transformers copy a hook by looking its class name up in accelerate, so the name must stay.
class AlignDevicesHook(hooks.AlignDevicesHook):
    """accelerate's hooks become this class in place, so every added attribute has a default here."""

    execution_device: Any
    embedding: str | None = None  # the token embedding, by its name in the module
    detour = False  # the module is not where its parent expects it, so its outputs go back
    before_forward: Callable[[nn.Module], None] | None = None
    slots: list[offload.Slot] | None = None  # while offloaded weights are loaded
    loaded_by_hand = False

    def pre_forward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if self.before_forward:
            self.before_forward(module)
        if self.offload:
            self._load(module, by_hand=not (args or kwargs))
        elif self.execution_device is not None:
            self.follow(module)
        if self.io_same_device or self.detour:
            self.input_device = getattr(first_tensor((args, kwargs)), "device", None)
        if self.execution_device is not None:
            device = as_device(self.execution_device)
            args, kwargs = send(args, device), send(kwargs, device, self._skipped())
            if isinstance(layer := module.__dict__.get("layer_idx"), int):
                for value in (*args, *kwargs.values()):
                    if is_cache(value):
                        move_cache(value, device, layer)
        if self.embedding:
            args, kwargs = self._join_tokens(module, self.embedding, args, kwargs)
        return args, kwargs

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        input_device = self.input_device
        self.unload(module)
        if input_device is not None and (
            self.io_same_device or (self.detour and input_device != self.execution_device)
        ):
            return send(output, input_device, self._skipped())
        return output

    def detach_hook(self, module: nn.Module) -> nn.Module:
        if self.offload:  # trained weights are newer than the stored ones that accelerate puts back
            for slot in offload.slots_of(module, self.place_submodules):
                if not slot.resting.is_meta:
                    self.original_devices.pop(slot.name, None)
        return super().detach_hook(module)

    def follow(self, module: nn.Module) -> None:
        expected = as_device(self.execution_device)
        if (device := working_device(module, expected)) != expected:
            bring_quantisation_state(module, device)
            self.execution_device, self.detour = device, True

    def unload(self, module: nn.Module) -> None:
        if self.slots is not None:
            slots, self.slots = self.slots, None
            offload.unload(slots, functools.partial(super().post_forward, module, None), self.loaded_by_hand)

    def _load(self, module: nn.Module, by_hand: bool) -> None:
        """A caller that loads weights by hand, as a LoRA merge does, may write to them."""
        self.unload(module)
        slots = offload.slots_of(module, self.place_submodules)
        if module.training and torch.is_grad_enabled():
            offload.make_trainable(slots, self.weights_map)
        if _unload_after_error not in module._forward_hooks.values() and any(not s.resting.is_meta for s in slots):
            module.register_forward_hook(_unload_after_error, always_call=True)
        self.slots, self.loaded_by_hand = slots, by_hand
        offload.load(slots, as_device(self.execution_device), functools.partial(super().pre_forward, module))

    def _skipped(self) -> Collection[str]:
        return [self.skip_keys] if isinstance(self.skip_keys, str) else self.skip_keys or ()

    def _join_tokens(self, module: nn.Module, embedding: str, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Send ids, positions and masks to where the embeddings will be: the model combines them with those."""
        embedded = kwargs.get("inputs_embeds")
        ids = kwargs.get("input_ids", args[0] if args else None)
        if isinstance(embedded, torch.Tensor):
            device = embedded.device
        elif isinstance(ids, torch.Tensor) and not ids.is_floating_point():
            device = _device_of(module.get_submodule(embedding)) or ids.device
        else:
            return args, kwargs

        def joined(name: str, value: Any) -> Any:
            per_token = isinstance(value, torch.Tensor) and ("mask" in name or not value.is_floating_point())
            return send(value, device) if per_token and name != "labels" and name not in self._skipped() else value

        return tuple(joined("", value) for value in args), {name: joined(name, value) for name, value in kwargs.items()}


def _device_of(module: nn.Module) -> torch.device | None:
    hook = device_hook(module)
    if hook is not None and hook.execution_device is not None:
        return working_device(module, as_device(hook.execution_device))
    return next((weight.device for weight in weights_of(module) if not weight.is_meta), None)


def _unload_after_error(module: nn.Module, args: Any, output: Any) -> None:
    """Gradient checkpointing ends a recomputation with an exception, and accelerate then skips `post_forward`."""
    if isinstance(hook := device_hook(module), AlignDevicesHook):
        hook.unload(module)
