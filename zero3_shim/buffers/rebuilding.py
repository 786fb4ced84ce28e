"""Recovers the exact value of rounded state by running its module's constructor again."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from zero3_shim.compat.dispatch import is_transformers_model

# The constructors whose results `zero.Init` casts.
_CAST_BY_ZERO_INIT = {"tensor", "empty", "zeros", "ones", "full", "arange", "eye", "randn"}
_MAX_MODULES = 2000


class Rebuilder:
    """Constructor arguments are guessed from attributes, so a value counts only if it rounds to the one at hand."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._built: dict[Any, nn.Module | None] = {}

    def unrounded(self, path: str, buffer: Tensor, half: torch.dtype) -> Tensor | None:
        """The fp32 value that `buffer` was rounded from, or None if it is exact or its origin is unknown."""
        present = buffer.as_subclass(Tensor).float().cpu()
        # Masks and small counts survive rounding. Frequencies that look like them have overflowed in fp16.
        if "freq" not in path and torch.equal(present, present.round().clamp(-255, 255)):
            return None
        for build in self._recipes(path, present):
            exact = build(None)
            if exact is None or exact.shape != present.shape or exact.dtype != torch.float:
                continue
            if torch.allclose(exact, present, rtol=1e-5, atol=0):  # devices differ in the last bit
                return None
            if _same(exact, present, half) or _same(build(_RoundingConstructors(half)), present, half):
                return exact
        return None

    def _recipes(self, path: str, present: Tensor) -> Iterator[Callable[[Any], Tensor | None]]:
        """From the nearest owner outwards; last, the rotary formula, whose base a module need not keep."""
        names = path.split(".")
        for depth in reversed(range(len(names))):
            owner = self._model.get_submodule(".".join(names[:depth]))
            inner = list(owner.modules())[1:]
            # A nested transformers model would enter zero.Init, and partition itself.
            if len(inner) > _MAX_MODULES or any(map(is_transformers_model, inner)):
                break
            yield lambda mode, owner=owner, depth=depth: _find(self._build(owner, mode), names[depth:])  # type: ignore[misc]
        if present.dim() == 1 and len(present) > 1 and present[0] == 1 and 0 < present[-1] < 1:
            size = 2 * len(present)
            estimate = math.exp(-math.log(present[-1]) * size / (size - 2))
            for digits in (0, 1):
                base = float(f"{estimate:.{digits}e}")
                yield lambda mode, base=base: _frequencies(base, size, mode)  # type: ignore[misc]

    def _build(self, module: nn.Module, mode: Any) -> nn.Module | None:
        from accelerate import init_empty_weights

        parameters = inspect.signature(type(module).__init__).parameters
        arguments = {name: vars(module)[name] for name in parameters if name in vars(module) and name != "device"}
        identity = [value if isinstance(value, (int, float, str)) else id(value) for value in arguments.values()]
        key = (type(module), mode is None, *identity)
        if key not in self._built:
            self._built[key] = None
            # Any failure only means that the guessed arguments were not the real ones.
            rounding = mode or contextlib.nullcontext()
            with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]), init_empty_weights(False), rounding:
                self._built[key] = type(module)(**arguments)
        return self._built[key]


class _RoundingConstructors(TorchFunctionMode):
    """Rounds as `zero.Init` does."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        cast = getattr(func, "__name__", "") in _CAST_BY_ZERO_INIT and result.is_floating_point()
        return result.to(self._dtype) if cast else result


def _find(module: Any, names: list[str]) -> Tensor | None:
    for name in names:
        module = getattr(module, name, None)
    return module.detach().cpu() if isinstance(module, Tensor) and not module.is_meta else None


def _frequencies(base: float, size: int, mode: Any) -> Tensor:
    with mode or contextlib.nullcontext():
        return 1.0 / base ** (torch.arange(0, size, 2, dtype=torch.float) / size)


def _same(candidate: Tensor | None, present: Tensor, half: torch.dtype) -> bool:
    """Equal once rounded, give or take the last bit."""
    if candidate is None or candidate.shape != present.shape:
        return False
    precision = torch.finfo(half)
    return torch.allclose(candidate.to(half).float(), present, rtol=precision.eps, atol=precision.tiny)
