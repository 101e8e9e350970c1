"""The interface through which the update loop gets its batches."""

from typing import Any, Protocol

from nibble.trainer.orchestrator.batches import TrainingBatch


class BatchSource(Protocol):
    """`DatasetSource` makes batches by running rollouts. A server's `JobQueue` gets them from its clients."""

    async def feed(self) -> None:
        """Runs beside the update loop, and is cancelled when that ends."""

    def take_batch(self) -> TrainingBatch | None:
        """Returns the batch for the next update, or None if there is none yet."""

    def finish_batch(self) -> dict[str, Any]:
        """Is called when the learner has trained on that batch. Returns more metrics for the step."""

    def report(self, metrics: dict[str, Any]) -> None:
        """Is given all the metrics of the step, once it is recorded."""

    def position(self) -> dict[str, Any]:
        """Returns what a resume needs in order to go on after the last finished batch. Checkpoints hold it."""

    def has_promised_work(self) -> bool:
        """Whether a run that was asked to stop must first go on for work that has been accepted."""

    def abandon(self, reason: str, engine_error: str | None) -> None:
        """Records every rollout that will now not be trained on, with `reason`. The engines have stopped by then."""
