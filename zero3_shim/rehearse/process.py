"""Readies this process to be forked into ranks."""

import contextlib
import gc
import importlib
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator

from zero3_shim.rehearse.subject import CannotRehearse

_IMPORTED_LATE = (
    "accelerate.utils.deepspeed",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.superoffload.superoffload_stage3",
    "deepspeed.runtime.zero.muon.muon_optimizer",  # seconds: it sets up torch.compile
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",  # for what all models share
)


def load_ahead() -> None:
    """Do what DeepSpeed and transformers put off until first use, which every forked rank would repeat."""
    for module in _IMPORTED_LATE:
        with contextlib.suppress(ImportError):  # not in older releases
            importlib.import_module(module)
    getattr(importlib.import_module("deepspeed.ops"), "__compatible_ops__", None)  # seconds: it runs other programs
    with contextlib.suppress(ImportError):
        importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("legacy")


def preload(quiet: bool = True) -> None:
    """Install the simulated accelerator, and import once what every rank needs."""
    if "deepspeed" not in sys.modules:  # or the caller has chosen an accelerator already
        os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", TOKENIZERS_PARALLELISM="false")
        if quiet:
            warnings.simplefilter("ignore")
            logging.getLogger("torch").setLevel(logging.ERROR)
            os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_VERBOSITY="error")
            os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1")
        from zero3_shim import simulator

        try:
            simulator.install()
        except simulator.BuildError as error:
            raise CannotRehearse(str(error)) from error
    importlib.import_module("zero3_shim.rehearse.staging")
    load_ahead()
    gc.freeze()  # DeepSpeed collects garbage many times as it starts


@contextlib.contextmanager
def commanding() -> Iterator[None]:
    """Keeps stdout for the result, since DeepSpeed logs there, and cleans up on SIGTERM as on Ctrl-C."""
    sys.stdout.flush()
    stdout, on_terminate = os.dup(1), signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
        signal.signal(signal.SIGTERM, on_terminate)
