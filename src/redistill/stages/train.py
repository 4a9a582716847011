"""Train: a student learns from exactly the batches that the teacher labelled.

Each batch is drawn again from its stored plan: the same images, crops, flips and mix. So the teacher's stored logits
belong to these very pixels, and no teacher is needed. The default loss, at T = 20, has no factor T²:

    loss = mean over the batch of  KL(softmax(teacher's logits / T) ‖ softmax(student's logits / T))

`train.labels` chooses other targets, for views that are drawn afresh: the teacher's logits as it goes (`online`), one
soft label for each image or tile, mixed as the pixels are (`image`), or cross-entropy with the images'
classes (`hard`).

The student starts from random weights, or from `train.init` under a new head; with `train.freeze`, only that head is
trained. It takes each stored epoch once, by default with AdamW under a cosine, and is scored on real validation images.
"""

from typing import Any

from redistill.batches.views import Batch
from redistill.training.learner import Learner, Scalars
from redistill.training.losses import Loss, student_loss
from redistill.training.optimiser import learning_rate


class Train:
    def __init__(self, network: Learner, settings: Any, steps_an_epoch: int, epochs: int) -> None:
        """`settings`: the stage's section of the recipe."""
        self.network, self.settings = network, settings
        self.steps_an_epoch, self.epochs = steps_an_epoch, epochs
        self.loss = self.chosen_loss()

    def chosen_loss(self) -> Loss:
        """From logits and their batch, to a loss for each view. Soft labels are `batch.logits`; hard, `.targets`."""
        return student_loss(self.settings)

    def step(self, number: int, batch: Batch) -> Scalars:
        network = self.network
        parts = network.micro_batches(batch)  # One part, unless `accumulation` asks for more.
        loss = sum(network.backward(self.loss(network(part.images), part), batch) for part in parts)
        lr = learning_rate(self.settings, number, self.steps_an_epoch, self.epochs)
        network.update(lr, number)
        return {"loss": loss, "lr": lr}
