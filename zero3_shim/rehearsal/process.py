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

from zero3_shim.rehearsal.subject import CannotRehearse
from zero3_shim.upstream.load_ahead import load_ahead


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
    importlib.import_module("zero3_shim.rehearsal.staging")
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
