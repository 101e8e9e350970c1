"""Records a `GRPOTrainer` or `RLOOTrainer`. It relies on four of TRL's private methods, as they are in TRL 1.20."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from nibble import recording
from nibble.backends.saved import record_checkpoint
from nibble.backends.trl.rewards import WrappedReward
from nibble.backends.trl.tokens import TokenWatcher, prompt_setup
from nibble.core.endings import ending_of
from nibble.core.errors import ConfigError, ModelCrashError, ModelTimeoutError
from nibble.core.extras import outdated
from nibble.core.outcomes import Fault, Outcome, floor, is_failure
from nibble.core.recorder import LedgerRecorder
from nibble.core.scores import NotAScoreError, read_score
from nibble.env.accuracy import summarize
from nibble.env.grades import Grade

OLDEST_TRL = "1.20"
_REFERENCES = ("reference", "answer", "solution", "ground_truth")
_NEEDED: tuple[str, ...] = (
    "_calculate_rewards",
    "_generate_and_score_completions",
    "reward_funcs",
    "reward_func_names",
)
_NEEDED += ("_generate", "_get_per_token_logps_and_entropies")
_NOT_SETTINGS = ("output_dir", "logging_dir", "run_name", "local_rank", "resume_from_checkpoint", "hub_token")


def record(
    trainer: Any,
    out: str | os.PathLike[str],
    *,
    leave_out_failures: bool = False,
    threshold: float = 1.0,
    resume: bool = False,
    allow_changes: bool = False,
    monitor: Mapping[str, Any] | bool | None = None,
    logprobs: bool = True,
) -> recording.Recorder:
    """Records a TRL trainer. In every process, write `with record(trainer, "runs/a"): trainer.train()`.

    Args:
        leave_out_failures: Where a reward raises, or gives an exception in place of a score, TRL gets None from
            every reward for that answer, and so leaves it out. Otherwise the exception is recorded and raised.
        threshold: In an evaluation, an answer is right when its reward is at least this.
        resume, allow_changes, monitor: As for `nibble.record`.
        logprobs: Record each token's log-probability, which `nibble replay` needs. That takes one more forward pass.
    """
    if problem := outdated("trl", OLDEST_TRL):
        raise ConfigError(f"trainer: {problem}")
    if not all(hasattr(trainer, name) for name in _NEEDED):
        raise ConfigError(f"trainer: got a {type(trainer).__name__}; give a GRPOTrainer or RLOOTrainer of TRL 1.20")
    if "_calculate_rewards" in vars(trainer):
        raise ConfigError("trainer: it is being recorded already; make a new one for a new run")
    if isinstance(monitor, Mapping) and monitor.get("canaries"):
        raise ConfigError("monitor.canaries: TRL's rewards grade whole batches, so they have none; remove it")
    accelerator = trainer.accelerator
    config = {name: value for name, value in trainer.args.to_dict().items() if name not in _NOT_SETTINGS}
    config |= {"trainer": type(trainer).__name__, "model": trainer.model.config.name_or_path}
    config["gpus"] = accelerator.num_processes * (accelerator.device.type != "cpu")
    # A reward model is known by its name, since its weights are not code.
    rewards = [getattr(getattr(each, "config", None), "name_or_path", each) for each in trainer.reward_funcs]
    recorder = recording.record(
        out,
        config=config,
        reward=rewards[0] if len(rewards) == 1 else rewards,
        tools=getattr(trainer, "tools", None) or None,
        resume=resume,
        allow_changes=allow_changes,
        rank=accelerator.process_index,
        world_size=accelerator.num_processes,
        monitor=monitor,
    )
    Recording(
        trainer, recorder, leave_out_failures=leave_out_failures, threshold=threshold, resume=resume, logprobs=logprobs
    )
    trainer.add_callback(_checkpoint_callback(recorder, accelerator))
    return recorder


def _checkpoint_callback(recorder: LedgerRecorder, accelerator: Any) -> Any:
    from transformers import TrainerCallback

    class CheckpointCallback(TrainerCallback):
        """Records the digests of each checkpoint that TRL saves."""

        def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            accelerator.wait_for_everyone()  # every process writes files of its own there
            if state.is_world_process_zero:
                record_checkpoint(recorder, state.global_step, Path(args.output_dir, f"checkpoint-{state.global_step}"))

    return CheckpointCallback()


class Recording:
    def __init__(
        self,
        trainer: Any,
        recorder: LedgerRecorder,
        *,
        leave_out_failures: bool,
        threshold: float,
        resume: bool,
        logprobs: bool = True,
        describe: Callable[[Any, list[int]], dict[str, Any]] | None = None,
        eval_fields: Mapping[str, Any] | None = None,
    ) -> None:
        """Hooks into `trainer`. If given, `describe` turns a row and an answer's ids into fields to record."""
        from torch import nn

        self._trainer, self._recorder, self._leave_out = trainer, recorder, leave_out_failures
        self._threshold, self._resume, self._describe = threshold, resume, describe
        self._eval_fields = dict(eval_fields or {})  # recorded with each evaluation's result
        self._wrapped = {
            place: WrappedReward(function, leave_out_failures)
            for place, function in enumerate(trainer.reward_funcs)
            if not isinstance(function, nn.Module)
        }
        trainer.reward_funcs = [
            self._wrapped[place].function if place in self._wrapped else function
            for place, function in enumerate(trainer.reward_funcs)
        ]
        self._calculate, trainer._calculate_rewards = trainer._calculate_rewards, self._rewards
        self._generate = trainer._generate_and_score_completions
        trainer._generate_and_score_completions = self._batch
        self._tokens = TokenWatcher(trainer, logprobs)
        # Two lambdas have one name, and would share a part.
        names = trainer.reward_func_names
        self._names = [f"{name}_{place}" if name in names[:place] else name for place, name in enumerate(names)]
        self._generated = False  # whether this batch has reached its rewards
        self._groups = 0  # the number of groups so far, on all ranks
        self._logged: list[tuple[int, bool]] = []  # each id in this rank's batch, and whether TRL got a reward
        self._evaluation: defaultdict[int, list[float | None]] = defaultdict(list)
        self._open_step: int | None = None  # a finished step whose metrics TRL has not logged yet
        trainer.add_callback(self._callback())

    @property
    def _group_size(self) -> int:
        trainer = self._trainer
        return int(trainer.num_generations if trainer.model.training else trainer.num_generations_eval)

    def _batch(self, inputs: Any, *arguments: Any, **more: Any) -> Any:
        self._logged, self._generated = [], False
        self._tokens.has_images = any("image" in row or "images" in row for row in inputs)
        try:
            output = self._generate(inputs, *arguments, **more)
        except Exception as error:
            if not self._generated:  # the engine, a `rollout_func` or an environment's `reset` has failed
                for fields in self._row_fields(inputs):
                    self._log(fields | {"error": error}, None)
            raise
        if self._logged:
            step = self._trainer.state.global_step + 1
            seen = (output["completion_mask"] * output.get("tool_mask", 1)).any(1).tolist()
            for (number, scored), advantage, unmasked in zip(
                self._logged, output["advantages"].tolist(), seen, strict=True
            ):
                reason = "failed" if not scored else None if unmasked else "masked"
                self._recorder.settle(
                    number, step=step, trained=not reason, reason=reason, advantage=None if reason else advantage
                )
        return output

    def _rewards(self, inputs: Any, prompts: Any, completions: Any, token_ids: Any, *rest: Any, **more: Any) -> Any:
        import torch

        self._generated = True
        for wrapped in self._wrapped.values():
            wrapped.returned = None
        try:
            table = self._calculate(
                inputs, prompts, completions, token_ids, *rest, **more
            )  # [answers of all ranks, rewards]
        except Exception as error:
            failures = self._failures(len(prompts))
            for fields, failure in zip(self._fields(inputs, prompts, completions, token_ids), failures, strict=True):
                # The answers that did not fail are cancelled, since some of their rewards never ran.
                cause = failure or (None if any(failures) else error)
                self._log(fields | (_ending(cause) if cause else {"outcome": "cancelled"}), None)
            raise
        failures, first = self._failures(len(prompts)), self._trainer.accelerator.process_index * len(prompts)
        for column in set(range(table.shape[1])) - self._wrapped.keys():  # the reward models
            scores = table[first : first + len(prompts), column].tolist()
            failures = [known or _failure(score) for known, score in zip(failures, scores, strict=True)]
        weights = self._trainer.reward_weights.to(table.device)
        floored = [isinstance(failure, ModelTimeoutError | ModelCrashError) for failure in failures]
        if self._leave_out:
            left_out = [failure is not None and not _is_model_fault(failure) for failure in failures]
            flags = self._trainer.accelerator.gather(
                torch.tensor([left_out, floored], device=table.device).T.contiguous()
            )
            # TRL counts a lone None as 0, so every reward of a failed answer has to go.
            table = table.masked_fill(flags.any(1, keepdim=True), math.nan)
            _fill_in_floors(table, weights, flags[:, 1], self._group_size)
        own = table[first : first + len(prompts)]
        totals = (own * weights).nansum(1).tolist()
        rows = zip(self._fields(inputs, prompts, completions, token_ids), own.tolist(), totals, failures, strict=True)
        for place, (fields, scores, total, failure) in enumerate(rows):
            parts = {n: s for n, s in zip(self._names, scores, strict=True) if not math.isnan(s)}
            grades = (w.returned[place] for w in self._wrapped.values() if w.returned)
            own_parts = next((grade.parts for grade in grades if isinstance(grade, Grade)), parts)
            fields |= {"reward": total if parts else None, "parts": None if floored[place] else own_parts or None}
            self._log(fields | (_ending(failure) if failure else {}), fields["reward"])
        return table

    def _failures(self, count: int) -> list[Grade | BaseException | None]:
        """Returns how a reward function failed on each of the last batch's `count` answers, or None if none did."""
        lists = [w.returned for w in self._wrapped.values() if w.returned and len(w.returned) == count]
        found = ([each for returned in lists if (each := _failure(returned[place]))] for place in range(count))
        return [min(failures, key=_is_model_fault, default=None) for failures in found]

    def _row_fields(self, inputs: Any) -> list[dict[str, Any]]:
        """Numbers the groups of this rank's batch, and returns the fields that each dataset row gives its rollout."""
        trainer, size = self._trainer, self._group_size
        first = self._groups * size + trainer.accelerator.process_index * len(inputs)
        self._groups += trainer.accelerator.num_processes * len(inputs) // size
        return [
            {
                "group": (first + place) // size,
                "env": row.get("environment") if getattr(trainer, "environment_factories", None) else None,
                "prompt": row.get("prompt"),
                "reference": next((row[name] for name in _REFERENCES if name in row), None),
            }
            for place, row in enumerate(inputs)
        ]

    def _fields(self, inputs: Any, prompts: Any, completions: Any, token_ids: Any) -> list[dict[str, Any]]:
        ends = {*self._trainer.eos_token_ids, self._trainer._tokenizer.pad_token_id}  # as for TRL's clipped_ratio
        found = self._row_fields(inputs)
        for fields, row, prompt, completion, ids in zip(found, inputs, prompts, completions, token_ids, strict=True):
            is_plain = (
                isinstance(completion, list) and len(completion) == 1 and completion[0].keys() == {"role", "content"}
            )
            fields |= {
                "prompt": prompt,  # with what an environment's `reset` added
                "completion": completion[0]["content"] if is_plain else completion,
                "completion_tokens": len(ids),
                "token_ids": ids,
                "outcome": None if len(ids) and ids[-1] in ends else "truncated",
            }
            fields |= self._describe(row, ids) if self._describe else {}
        for fields, more in zip(found, self._tokens.fields(self._group_size), strict=True):
            fields |= more
        return found

    def _log(self, fields: dict[str, Any], given: float | None) -> None:
        """Records one training or evaluation rollout. `given` is the reward that TRL got for it."""
        step = self._trainer.state.global_step
        if self._trainer.model.training:
            self._logged.append((self._recorder.log(step=step + 1, pending=True, **fields), given is not None))
        else:
            self._recorder.log_eval(step=step, **fields)
            failed = is_failure(fields.get("fault", Fault.NONE))
            self._evaluation[fields["group"]].append(None if failed else given)

    def _callback(self) -> Any:
        from accelerate.utils import gather_object
        from transformers import TrainerCallback

        wrapper, recorder = self, self._recorder

        class Callback(TrainerCallback):
            def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
                if state.is_world_process_zero:
                    recorder.event("setup", setup=prompt_setup(wrapper._trainer))
                if wrapper._resume:
                    recorder.rewind(state.global_step)

            def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
                wrapper._open_step = state.global_step
                if not control.should_log:
                    self.on_log(args, state, control, logs={})

            def on_log(self, args: Any, state: Any, control: Any, **more: Any) -> None:
                if wrapper._open_step is not None:
                    step, wrapper._open_step = wrapper._open_step, None
                    logs = more.get("logs") or {}
                    recorder.end_step(step, **{n: v for n, v in logs.items() if n not in ("step", "self")})

            def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
                groups: defaultdict[int, list[float | None]] = defaultdict(list)
                for group, rewards in gather_object(list(wrapper._evaluation.items())):
                    groups[group] += rewards
                wrapper._evaluation.clear()
                if groups and state.is_world_process_zero:
                    figures = summarize(list(groups.values()), wrapper._threshold)
                    recorder.end_eval(state.global_step, **figures | wrapper._eval_fields)

        return Callback()


def _fill_in_floors(table: Any, weights: Any, floored: Any, group_size: int) -> None:
    """Gives each answer in the mask `floored` a total reward of 0, or its group's lowest total if that is less.

    `table` is [answers, reward functions] and is changed in place. `weights` weighs its columns in a total.
    """
    for group, rows in zip(table.split(group_size), floored.split(group_size), strict=True):
        totals = (group * weights).nansum(1).tolist()
        lowest = floor(totals)
        # A copy of the worst answer's scores has the right sum under any weights.
        group[rows] = group[totals.index(lowest)].clone() if lowest else lowest


def _failure(score: Any) -> Grade | BaseException | None:
    """Returns the failure that a reward gave for one answer, or None if it gave none.

    A failure is an exception, a `Grade` with a fault, or a score that is not a finite number. A reward that returns
    None has not failed, since to TRL that means that it does not apply.
    """
    if isinstance(score, Grade):
        return None if score.fault is Fault.NONE else score
    if score is None or isinstance(score, BaseException):
        return score
    try:
        read_score(score)
    except NotAScoreError:
        return Grade(Outcome.GRADER_ERROR, Fault.INFRASTRUCTURE, error=f"a reward gave {score!s:.200}")
    return None


def _is_model_fault(failure: Grade | BaseException) -> bool:
    return _ending(failure)["fault"] is Fault.MODEL


def _ending(failure: Grade | BaseException) -> dict[str, Any]:
    if isinstance(failure, Grade):
        return {"outcome": failure.outcome, "fault": failure.fault, "error": failure.error}
    outcome, fault = ending_of(failure, None, has_completion=True)
    return {"outcome": outcome, "fault": fault, "error": failure}
