"""Records a `GRPOTrainer` or `RLOOTrainer`. It wraps two of TRL's private methods, as they are in TRL 1.20."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from nibble import recording
from nibble.backends.trl.rewards import WrappedReward
from nibble.core.endings import ending_of
from nibble.core.errors import ConfigError, ModelCrashError, ModelTimeoutError
from nibble.core.outcomes import Fault, Outcome, floor, is_failure
from nibble.core.recorder import LedgerRecorder
from nibble.env.accuracy import summarize
from nibble.env.grades import Grade

_NEEDED = ("_calculate_rewards", "_generate_and_score_completions", "reward_funcs", "reward_func_names")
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
) -> recording.Recorder:
    """Records a TRL trainer. In every process, write `with record(trainer, "runs/a"): trainer.train()`.

    Args:
        leave_out_failures: Where a reward raises, or gives an exception in place of a score, TRL gets None from
            every reward for that answer, and so leaves it out. Otherwise the exception is recorded and raised.
        threshold: In an evaluation, an answer is right when its reward is at least this.
        resume, allow_changes, monitor: As for `nibble.record`.
    """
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
    Recording(trainer, recorder, leave_out_failures=leave_out_failures, threshold=threshold, resume=resume)
    return recorder


class Recording:
    def __init__(
        self,
        trainer: Any,
        recorder: LedgerRecorder,
        *,
        leave_out_failures: bool,
        threshold: float,
        resume: bool,
        text: Callable[[Any, list[int]], str] | None = None,
    ) -> None:
        """Hooks into `trainer`. If given, `text` turns a row and token ids into the answer that the reward saw."""
        from torch import nn

        self._trainer, self._recorder, self._leave_out = trainer, recorder, leave_out_failures
        self._threshold, self._resume, self._text = threshold, resume, text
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
        self._groups = 0  # the number of groups so far, on all ranks
        self._logged: list[tuple[int, bool]] = []  # each id in this rank's batch, and whether TRL got a reward
        self._evaluation: defaultdict[int, list[float | None]] = defaultdict(list)
        self._open_step: int | None = None  # a finished step whose metrics TRL has not logged yet
        trainer.add_callback(self._callback())

    @property
    def _group_size(self) -> int:
        trainer = self._trainer
        return int(trainer.num_generations if trainer.model.training else trainer.num_generations_eval)

    def _batch(self, *arguments: Any, **more: Any) -> Any:
        self._logged = []
        output = self._generate(*arguments, **more)
        if self._logged:
            step, seen = self._trainer.state.global_step + 1, output["completion_mask"].any(1).tolist()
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
            parts = {n: s for n, s in zip(self._trainer.reward_func_names, scores, strict=True) if not math.isnan(s)}
            grades = (w.returned[place] for w in self._wrapped.values() if w.returned)
            own_parts = next((grade.parts for grade in grades if isinstance(grade, Grade)), parts)
            fields |= {"reward": total if parts else None, "parts": None if floored[place] else own_parts or None}
            self._log(fields | (_ending(failure) if failure else {}), fields["reward"])
        return table

    def _failures(self, count: int) -> list[Grade | BaseException | None]:
        """Returns the failure of each of the last batch's `count` answers, or None for one that did not fail.

        A failure is an exception, a `Grade` with a fault, or a score that is not finite. A reward that returns None has
        not failed, since to TRL that means that it does not apply.
        """

        def failure(item: Any) -> Grade | BaseException | None:
            if isinstance(item, Grade):
                return None if item.fault is Fault.NONE else item
            if item is None or isinstance(item, BaseException) or math.isfinite(item):
                return item if isinstance(item, BaseException) else None
            return Grade(Outcome.GRADER_ERROR, Fault.INFRASTRUCTURE, error=f"a reward gave {float(item)}")

        lists = [w.returned for w in self._wrapped.values() if w.returned and len(w.returned) == count]
        found = ([each for returned in lists if (each := failure(returned[place]))] for place in range(count))
        return [min(failures, key=_is_model_fault, default=None) for failures in found]

    def _fields(self, inputs: Any, prompts: Any, completions: Any, token_ids: Any) -> list[dict[str, Any]]:
        trainer, size = self._trainer, self._group_size
        first = self._groups * size + trainer.accelerator.process_index * len(prompts)
        self._groups += trainer.accelerator.num_processes * len(prompts) // size
        ends = trainer.model.generation_config.eos_token_id
        ends = {*(ends if isinstance(ends, list) else [ends]), trainer._tokenizer.eos_token_id}
        found = []
        for place, (row, prompt, completion, ids) in enumerate(
            zip(inputs, prompts, completions, token_ids, strict=True)
        ):
            is_plain = (
                isinstance(completion, list) and len(completion) == 1 and completion[0].keys() == {"role", "content"}
            )
            text = self._text(row, ids) if self._text else completion[0]["content"] if is_plain else completion
            found.append(
                {
                    "group": (first + place) // size,
                    "prompt": prompt,
                    "completion": text,
                    "reference": next((row[name] for name in ("reference", "answer", "solution") if name in row), None),
                    "completion_tokens": len(ids),
                    "token_ids": ids,
                    "outcome": None if len(ids) and ids[-1] in ends else "truncated",
                }
            )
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
                    recorder.end_eval(state.global_step, **summarize(list(groups.values()), wrapper._threshold))

            def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
                folder = Path(args.output_dir, f"checkpoint-{state.global_step}").absolute()
                if state.is_world_process_zero and folder.is_relative_to(recorder.path) and folder.is_dir():
                    recorder.checkpoint(state.global_step, folder)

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


def _is_model_fault(failure: Grade | BaseException) -> bool:
    return _ending(failure)["fault"] is Fault.MODEL


def _ending(failure: Grade | BaseException) -> dict[str, Any]:
    if isinstance(failure, Grade):
        return {"outcome": failure.outcome, "fault": failure.fault, "error": failure.error}
    outcome, fault = ending_of(failure, None, has_completion=True)
    return {"outcome": outcome, "fault": fault, "error": failure}
