"""Implements `backend="trl"`, which runs a `nibble.train` call on TRL with nibble's graders, ledger and monitor."""

import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from nibble.backends.protocol import Backend, Session
from nibble.backends.trl.recording import OLDEST_TRL, Recording
from nibble.config.defaults import uses_bf16
from nibble.config.machine import this_machine
from nibble.config.settings import Settings
from nibble.core.errors import ConfigError
from nibble.core.extras import lacking, outdated
from nibble.core.permissions import follow_umask
from nibble.core.processes import send_output_to
from nibble.trainer import checkpoints
from nibble.trainer.dataset_fields import dataset_fields
from nibble.trainer.job import Job
from nibble.trainer.shutdown import Ended

if TYPE_CHECKING:
    from nibble.env.chat.prompts import Prompt
    from nibble.env.grades import Grade
    from nibble.trainer.preflight import Inputs

_LOSSES = {"grpo": {"loss_type": "grpo"}, "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"}, "rloo": {}}


class Trl(Backend):
    honours = (
        *("algorithm", "gpus", "seed", "resume", "from_step", "optimizer", "lora", "grading", "eval", "loss.kl"),
        "chat",
        *("sampling.temperature", "sampling.top_p", "sampling.max_new_tokens", "sampling.max_prompt_tokens"),
        *("batch.prompts", "batch.answers_per_prompt", "placement.precision"),
        *("schedule.updates", "schedule.checkpoint_every", "schedule.keep_checkpoints"),
    )
    fixed: ClassVar[Mapping[str, Any]] = {
        "schedule.max_staleness": 0,
        "batch.minibatches": 1,
        "monitor.canaries": 0,
        "monitor.on_alarm": "warn",
    }

    _has_trained = False

    def problems(self, settings: Settings) -> Iterator[tuple[str, str]]:
        if need := lacking("this backend", "trl", "trl") or outdated("trl", OLDEST_TRL):
            yield "backend", need
        if settings.algorithm not in _LOSSES:
            yield ("algorithm", f"TRL has no {settings.algorithm} as nibble defines it; use {', '.join(_LOSSES)}")
        if settings.gpus > 1:
            yield ("gpus", "this backend uses one; set gpus=1, or launch TRL yourself with nibble.backends.trl.record")

    def check(self, job: Job) -> Iterable[str]:
        from nibble.trainer.preflight import check_inputs, try_user_code

        if job.model.adapter:
            raise ConfigError("model: this backend cannot start from an adapter; merge it, or use the bundled trainer")
        self._inputs = check_inputs(job, try_user_code(job))
        if job.settings.lora.targets:
            from nibble.trainer.learner.adapters import check_targets

            check_targets(job.model, job.settings.lora.targets)
        return self._inputs.warnings

    def train(self, job: Job, session: Session) -> Ended | None:
        self._has_trained = True
        if job.settings.gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        send_output_to(job.out / "logs" / "trl.log")
        rows = _Rows(self._inputs, job.settings, session)
        trainer = self._trainer(job, session, rows)
        trainer.add_callback(_checkpoint_callback(job, session))
        threshold = job.settings.eval.threshold
        Recording(
            trainer,
            session.recorder,
            leave_out_failures=True,
            threshold=threshold,
            resume=job.resume,
            describe=lambda row, ids: rows.fields(row["row"], ids),
            eval_fields={"in_training": self._inputs.in_training},
        )
        _, newest = checkpoints.newest(job.out)
        trainer.train(resume_from_checkpoint=newest and str(newest))
        return Ended("finished") if trainer.state.global_step >= job.settings.schedule.updates else None

    def close(self, job: Job) -> None:
        if self._has_trained and job.monitored:
            checkpoints.delete_old(job, live=False)

    def _trainer(self, job: Job, session: Session, rows: "_Rows") -> Any:
        import peft
        import transformers
        import trl

        s, inputs = job.settings, self._inputs
        stop_tokens = sorted(inputs.tokenizer.stop_tokens)

        def reward(completion_ids: list[list[int]], row: list[int], **_: Any) -> list["Grade"]:
            pairs = ((n, rows.text(n, ids)) for n, ids in zip(row, completion_ids, strict=True))
            groups = [
                (rows.prompt(n).row, [text for _, text in run]) for n, run in itertools.groupby(pairs, lambda p: p[0])
            ]
            return [grade for group in session.grade(groups) for grade in group]

        config, kind = (trl.RLOOConfig, trl.RLOOTrainer) if s.algorithm == "rloo" else (trl.GRPOConfig, trl.GRPOTrainer)
        adapter = s.lora.rank and peft.LoraConfig(
            r=s.lora.rank, lora_alpha=s.lora.alpha, target_modules=s.lora.targets or "all-linear", task_type="CAUSAL_LM"
        )
        own_template = {"chat_template": s.chat.template} if s.chat.template else {}
        trainer: Any = kind(
            model=job.model.source,
            processing_class=transformers.AutoTokenizer.from_pretrained(
                job.model.source, revision=job.model.revision, padding_side="left", **own_template
            ),
            reward_funcs=reward,
            args=config(
                generation_kwargs={"eos_token_id": stop_tokens}, **_arguments(job, evaluates=bool(inputs.held_out))
            ),
            train_dataset=_dataset(rows.training, s.batch.prompts),
            eval_dataset=_dataset(rows.held_out, 1),
            peft_config=adapter or None,
        )
        # The model sees the tokens that were shown before launch, and stops where it would under the bundled trainer.
        trainer._tokenize_prompts = lambda names: ([rows.prompt(int(n)).tokens.tolist() for n in names], None, {})
        trainer.eos_token_ids = stop_tokens
        return trainer


class _Rows:
    """Numbers the training prompts and then the held-out ones. TRL's datasets hold only those numbers."""

    def __init__(self, inputs: "Inputs", settings: Settings, session: Session) -> None:
        self._inputs, self._recorder = inputs, session.recorder
        self.training = range(len(inputs.prompts[None]))
        self.held_out = range(len(self.training), len(self.training) + len(inputs.held_out))
        self.prompt = functools.lru_cache(2 * settings.batch.prompts)(self._draw)

    def text(self, number: int, tokens: list[int]) -> str:
        """Returns the answer that the reward sees, given the `tokens` that were sampled for the prompt `number`."""
        prompt, tokenizer = self.prompt(number), self._inputs.tokenizer
        return tokenizer.opening(prompt.tokens, prompt.row.prompt) + tokenizer.decode(np.array(tokens))

    def fields(self, number: int, tokens: list[int]) -> dict[str, Any]:
        """Returns the prompt, answer and reference to record for a rollout, with its row's small columns."""
        prompt = self.prompt(number)
        texts = {"prompt": prompt.row.shown, "completion": self.text(number, tokens), "reference": prompt.row.reference}
        return texts | dataset_fields(prompt.recorded)

    def _draw(self, number: int) -> "Prompt":
        if number in self.held_out:
            return self._inputs.held_out[number - self.held_out.start]
        return self._inputs.prompts[None].draw(number, lambda cause: self._recorder.event("left_out", message=cause))


def _dataset(numbers: range, least: int) -> Any:
    """Returns a dataset with a row for each of `numbers`, or None if there are none.

    They are repeated until there are at least `least` rows, since TRL drops an incomplete batch.
    """
    from datasets import Dataset

    if not numbers:
        return None
    repeated = list(numbers) * -(-least // len(numbers))
    return Dataset.from_dict({"prompt": list(map(str, repeated)), "row": repeated})


def _arguments(job: Job, evaluates: bool) -> dict[str, Any]:
    s = job.settings
    evaluation = {
        "eval_strategy": "steps",
        "eval_on_start": not checkpoints.saved(job.out),
        "eval_steps": s.eval.every or s.schedule.updates,
        "num_generations_eval": s.eval.samples,
        "per_device_eval_batch_size": s.eval.samples * max(1, 8 // s.eval.samples),
    }
    return {
        "output_dir": str(job.out / "checkpoints"),
        "use_cpu": not s.gpus,
        "seed": s.seed % 2**32,
        "bf16": uses_bf16(s, this_machine()),
        "model_init_kwargs": {"dtype": "float32", "revision": job.model.revision},
        "gradient_checkpointing": bool(s.gpus),
        "temperature": s.sampling.temperature,
        "top_p": s.sampling.top_p,
        "max_completion_length": s.sampling.max_new_tokens,
        "num_generations": s.batch.answers_per_prompt,
        "per_device_train_batch_size": s.batch.answers_per_prompt,
        "gradient_accumulation_steps": s.batch.prompts,
        "max_steps": s.schedule.updates,
        "save_steps": s.schedule.checkpoint_every,
        "learning_rate": s.optimizer.lr,
        "lr_scheduler_type": s.optimizer.schedule.replace("constant", "constant_with_warmup"),
        "warmup_steps": s.optimizer.warmup,
        "adam_beta1": s.optimizer.beta1,
        "adam_beta2": s.optimizer.beta2,
        "weight_decay": s.optimizer.weight_decay,
        "max_grad_norm": s.optimizer.max_grad_norm,
        "beta": s.loss.kl,
        "logging_steps": 1,
        "report_to": "none",
        "disable_tqdm": True,
        **_LOSSES[s.algorithm],
        **(evaluation if evaluates else {}),
    }


def _checkpoint_callback(job: Job, session: Session) -> Any:
    from transformers import TrainerCallback

    class CheckpointCallback(TrainerCallback):
        """Stops TRL when the run is asked to stop, renames and records each checkpoint, and deletes old ones."""

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if session.stopping:
                control.should_save = control.should_training_stop = True

        def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            session.recorder.flush()  # no checkpoint may be ahead of the ledger
            folder = checkpoints.folder(job.out, state.global_step)
            Path(args.output_dir, f"checkpoint-{state.global_step}").rename(folder)
            follow_umask(folder)
            session.recorder.checkpoint(state.global_step, folder)
            checkpoints.delete_old(job, live=True)

    return CheckpointCallback()
