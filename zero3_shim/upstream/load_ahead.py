"""Work that DeepSpeed and transformers put off until first use, which every forked rank would otherwise repeat."""

import contextlib
import importlib

_IMPORTED_LATE = (
    "accelerate.utils.deepspeed",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.superoffload.superoffload_stage3",
    "deepspeed.runtime.zero.muon.muon_optimizer",  # seconds: it sets up torch.compile
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",  # for what all models share
)


def load_ahead() -> None:
    for module in _IMPORTED_LATE:
        with contextlib.suppress(ImportError):  # not in older releases
            importlib.import_module(module)
    getattr(importlib.import_module("deepspeed.ops"), "__compatible_ops__", None)  # seconds: it runs other programs
    with contextlib.suppress(ImportError):
        importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("legacy")
