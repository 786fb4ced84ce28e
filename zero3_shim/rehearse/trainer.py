"""The real Trainer, set up so that a run can be compared with a plain one."""

from operator import itemgetter
from typing import Any

import transformers
from torch.utils.data import DataLoader

from zero3_shim.rehearse.parity import Batches, LossFunction, model_loss

_FOR_COMPARISON = {
    "per_device_train_batch_size": 1,
    "per_device_eval_batch_size": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}


def training_arguments(folder: object, kind: Any = transformers.TrainingArguments, **settings: Any) -> Any:
    """Quiet, and with no side effects."""
    return kind(str(folder), **_FOR_COMPARISON | settings)


class BatchTrainer(transformers.Trainer):
    """Gives each rank the batch that the plain run gave it, and keeps the losses."""

    def __init__(
        self, model: Any, arguments: Any, batches: Batches, loss_of: LossFunction = model_loss, **options: Any
    ) -> None:
        own = [by_rank[arguments.process_index] for by_rank in batches]
        super().__init__(model, arguments, train_dataset=own, eval_dataset=own[:2], **options)
        self.model_accepts_loss_kwargs = False  # each micro-batch counts equally, as in the plain run
        self._loss_of = loss_of
        self._losses: list[float] = []

    def get_train_dataloader(self) -> Any:
        return DataLoader(self.train_dataset, collate_fn=itemgetter(0))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        return DataLoader(self.eval_dataset, collate_fn=itemgetter(0))

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **unused: Any) -> Any:
        loss = self._loss_of(model, inputs)
        self._losses.append(loss.item())
        return (loss, {}) if return_outputs else loss

    def take_losses(self) -> list[float]:
        """This rank's, since the last call."""
        losses, self._losses = self._losses, []
        return losses
