"""Records a verl 0.9 run. A reward manager in Ray's workers reports each rollout to the launching process.

The reports wait in a Ray actor, so the signing key stays on the machine that launched the run.
"""

import asyncio
import contextlib
import os
import pickle
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from nibble import recording
from nibble.core.endings import ending_of
from nibble.core.errors import RunError
from nibble.core.rollout import describe
from nibble.core.values import from_json, to_json

_NAMESPACE = "nibble"
_POLL_SECONDS, _FIND_SECONDS = 0.2, 120.0
_HELD_OUT = ("test", "val", "validation")


@contextlib.contextmanager
def record(config: Any, out: str | os.PathLike[str], **options: Any) -> Iterator[recording.Recorder]:
    """Records the verl run that starts inside this `with` block, by wrapping the reward manager in `config`.

    `options` are passed to `nibble.record`.
    """
    from omegaconf import OmegaConf, open_dict
    from verl.trainer.ppo.reward import get_custom_reward_fn

    settings: Any = OmegaConf.to_container(config)
    nodes = settings.get("trainer") or {}
    settings["gpus"] = nodes.get("nnodes", 0) * nodes.get("n_gpus_per_node", 0)
    custom = get_custom_reward_fn(config)
    reward = custom.args[0] if custom else None  # verl's own wrapper holds the user's function
    manager, name = config.reward.reward_manager, uuid.uuid4().hex
    inner: Any = OmegaConf.to_container(manager)
    with recording.record(out, **{"config": settings, "reward": reward} | options) as recorder:
        relay = _Relay(recorder, name)
        with open_dict(config):
            config.nibble = {"mailbox": name, "manager": inner}
            manager.source, manager.name, manager.module.path = "importlib", "RewardManager", f"pkg://{__name__}"
        try:
            yield recorder
        finally:
            with open_dict(config):
                config.reward.reward_manager = inner
                del config["nibble"]
            relay.finish()


class RewardManager:
    """Wraps the user's reward manager in each of verl's workers. It reports each rollout, and changes no score."""

    def __init__(self, config: Any, tokenizer: Any, **more: Any) -> None:
        from omegaconf import OmegaConf
        from verl.trainer.ppo.reward import resolve_reward_manager_cls

        original = OmegaConf.merge(config, {"reward": {"reward_manager": config.nibble.manager}})
        self._inner = resolve_reward_manager_cls(original)(config=original, tokenizer=tokenizer, **more)
        self._tokenizer, self._name = tokenizer, config.nibble.mailbox
        self._mailbox: Any = None

    @classmethod
    def assemble_rm_scores(cls, data: Any, scores: list[float]) -> Any:
        from verl.experimental.reward_loop.reward_manager.base import RewardManagerBase

        return RewardManagerBase.assemble_rm_scores(data, scores)

    async def run_single(self, data: Any) -> Any:
        fields = self._describe(data[-1])
        try:
            result = await self._inner.run_single(data)
        except Exception as error:
            outcome, fault = ending_of(error, None, has_completion=True)
            await self._report(fields | {"outcome": outcome.value, "fault": fault.value, "error": describe(error)})
            raise
        parts = dict(result.get("reward_extra_info") or {})
        # A reward function that has to give verl a number can say beside it what really happened.
        fields |= {name: value for name in ("outcome", "fault", "error") if (value := parts.pop(name, None))}
        await self._report(fields | {"reward": result["reward_score"], "parts": parts or None})
        return result

    def _describe(self, item: Any) -> dict[str, Any]:
        row, (prompt, answer) = item.non_tensor_batch, (item.batch[name] for name in ("prompts", "responses"))
        mask = item.batch["attention_mask"].bool()
        # The agent loop gives lengths, and a finished batch gives padding.
        prompt = prompt[: row["prompt_len"]] if "prompt_len" in row else prompt[mask[: len(prompt)]]
        answer = answer[: row["response_len"] if "response_len" in row else int(mask[-len(answer) :].sum())]
        version = (row.get("tool_extra_fields") or {}).get("max_global_steps")
        return {
            "step": row["global_steps"] if "global_steps" in row else 0 if version is None else version + 1,
            "held_out": row.get("validate") or (row.get("extra_info") or {}).get("split") in _HELD_OUT,
            "group": row.get("uid"),
            "env": row.get("data_source"),
            "host": os.uname().nodename,
            "prompt": self._tokenizer.decode(prompt, skip_special_tokens=True),
            "completion": self._tokenizer.decode(answer, skip_special_tokens=True),
            "reference": (row.get("reward_model") or {}).get("ground_truth"),
            "completion_tokens": len(answer),
            "outcome": None if self._tokenizer.eos_token_id in answer[-2:].tolist() else "truncated",
        }

    async def _report(self, fields: Mapping[str, Any]) -> None:
        import ray

        deadline = time.monotonic() + _FIND_SECONDS
        while self._mailbox is None:
            try:
                self._mailbox = ray.get_actor(self._name, _NAMESPACE)
            except ValueError:
                if time.monotonic() > deadline:
                    raise RunError("nibble's recorder is not on this Ray cluster; train inside `with record`") from None
                await asyncio.sleep(_POLL_SECONDS)
        await self._mailbox.put.remote(pickle.dumps(from_json(to_json(fields))))


class _Mailbox:
    def __init__(self) -> None:
        self._held: list[bytes] = []

    def put(self, report: bytes) -> None:
        self._held.append(report)

    def take(self) -> list[bytes]:
        held, self._held = self._held, []
        return held


class _Relay:
    def __init__(self, recorder: recording.Recorder, name: str) -> None:
        self._recorder, self._name, self._ending = recorder, name, threading.Event()
        self._step: int | None = None
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        self._ending.set()
        self._thread.join()
        if self._failure:
            raise RunError(f"rollouts were lost on their way from Ray's workers: {self._failure}")
        if self._step is not None:
            self._recorder.end_step(self._step)

    def _run(self) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        while not ray.is_initialized():  # verl connects by itself, with its own settings
            if self._ending.wait(_POLL_SECONDS):
                return
        try:
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
            options = {"name": self._name, "namespace": _NAMESPACE, "num_cpus": 0, "scheduling_strategy": here}
            mailbox, last = ray.remote(_Mailbox).options(**options).remote(), False
            while not last:
                last = self._ending.wait(_POLL_SECONDS)
                for report in ray.get(mailbox.take.remote()):
                    self._log(pickle.loads(report))
        except Exception as error:  # noqa: BLE001 - the block's end raises it, and so seals the run as failed
            self._failure = error

    def _log(self, fields: dict[str, Any]) -> None:
        if fields.pop("held_out"):
            self._recorder.log_eval(**fields)
            return
        if self._step is not None and fields["step"] > self._step:
            self._recorder.end_step(self._step)
        self._step = max(self._step or 0, fields["step"])
        self._recorder.log(**fields)
