"""Runs a conversation between the model's turns: its tool calls, or its moves in a game."""

import itertools
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any

from nibble.api.prepare import Job
from nibble.core.errors import NibbleError
from nibble.core.outcomes import Fault, Outcome
from nibble.env.chat.tokenizer import Tokenizer
from nibble.env.datasets.rows import Messages
from nibble.env.grades import Grade
from nibble.env.tools import Call, read_calls
from nibble.env.workers.graders import Graders
from nibble.env.workers.tasks import GameReset, GameStep, Observation, ToolCall, ToolReply
from nibble.trainer.orchestrator.engine_pool import Generation
from nibble.trainer.orchestrator.groups import Group, RolloutState

Later = Callable[[Coroutine[Any, Any, Any], Callable[[Any], None]], None]  # runs work, then a call with its result

_MOST_CALLS = 16  # in one turn


class Turns:
    def __init__(
        self,
        job: Job,
        tokenizer: Tokenizer,
        generation: Generation,
        graders: Graders,
        later: Later,
        end: Callable[[RolloutState, Grade | None], None],
    ) -> None:
        """`end` is given each rollout once, with the failure that ended it, if one did."""
        self._sources, self._settings, self._tokenizer = job.sources, job.settings, tokenizer
        self._generation, self._graders, self._later, self._finish = generation, graders, later, end
        self._episodes = itertools.count()

    def start(self, group: Group) -> None:
        if not self._sources[group.prompt.env].has_game:
            self._ask(group.rollouts)
            return
        for rollout in group.rollouts:
            rollout.episode = next(self._episodes)
            reset = GameReset(group.prompt.env, rollout.episode, group.prompt.row)
            self._later(self._graders.play(reset), partial(self._was_reset, rollout))

    def answered(self, rollout: RolloutState) -> None:
        env, text = rollout.group.prompt.env, rollout.text or ""
        names = [schema["function"]["name"] for schema in self._sources[env].tools]
        calls = read_calls(text, names) if names and not rollout.truncated else []
        if calls and rollout.turns < self._settings.turns.limit:
            self._later(self._call_all(env, calls), partial(self._called, rollout))
        elif rollout.episode is not None and not calls:
            self._later(self._graders.play(GameStep(rollout.episode, text)), partial(self._stepped, rollout))
        else:
            rollout.truncated |= bool(calls)
            self.end(rollout)

    def end(self, rollout: RolloutState, failure: Grade | None = None) -> None:
        if rollout.episode is not None:
            self._later(self._graders.end_game(rollout.episode), lambda _: None)
            rollout.episode = None
        self._finish(rollout, failure)

    def _ask(self, rollouts: Sequence[RolloutState]) -> None:
        room = self._settings.turns.max_tokens - len(rollouts[0].context)
        self._generation.ask(rollouts, min(room, self._settings.sampling.max_new_tokens))

    def _was_reset(self, rollout: RolloutState, reply: Observation | Grade) -> None:
        if isinstance(reply, Grade):  # whatever it raised, the model has had no turn
            self.end(rollout, reply if reply.fault is not Fault.MODEL else _broken(f"reset failed: {reply.error}"))
            return
        if reply.messages is not None:
            tools = self._sources[rollout.group.prompt.env].tools
            try:
                opening = self._tokenizer.encode(reply.messages, "what reset returned", tools)
            except NibbleError as error:
                self.end(rollout, _broken(str(error)))
                return
            limit = min(self._settings.sampling.max_prompt_tokens, self._settings.turns.max_tokens - 1)
            if len(opening) > limit:
                self.end(rollout, _broken(f"reset returned {len(opening)} tokens, over the prompt limit of {limit}"))
                return
            rollout.prompt, rollout.opening = reply.messages, opening
        self._ask([rollout])

    async def _call_all(
        self, env: str | None, calls: Sequence[Call]
    ) -> list[tuple[Call, ToolReply | Grade, str | None]]:
        """In the order written, since a later call may count on an earlier one's effect."""
        replies: list[tuple[Call, ToolReply | Grade, str | None]] = []
        for call in calls[:_MOST_CALLS]:
            if call.arguments is None:
                replies.append((call, ToolReply(f"Error: {call.problem}", malformed=True), None))
                continue
            replies.append((call, *await self._graders.call(ToolCall(env, call.name, call.arguments))))
            if isinstance(replies[-1][1], Grade):
                return replies
        if len(calls) > _MOST_CALLS:
            replies.append((Call(), ToolReply(f"Error: only {_MOST_CALLS} calls run in a turn", malformed=True), None))
        return replies

    def _called(self, rollout: RolloutState, replies: list[tuple[Call, ToolReply | Grade, str | None]]) -> None:
        told: Messages = []
        for call, reply, incident in replies:
            rollout.counts["tool_calls"] += 1
            rollout.incidents += [f"the tool {call.name}: {incident}"] if incident else []
            if isinstance(reply, Grade):
                self.end(rollout, reply)
                return
            rollout.counts["bad_tool_calls"] += reply.malformed or reply.refused
            told.append({"role": "tool", "name": call.name, "content": reply.text})
        self._tell(rollout, told)

    def _stepped(self, rollout: RolloutState, reply: Observation | Grade) -> None:
        if isinstance(reply, Grade):
            self.end(rollout, reply)
            return
        assert reply.reward is not None
        rollout.earned += reply.reward.reward or 0.0
        rollout.parts |= reply.reward.parts
        if reply.messages is None or rollout.truncated or rollout.turns >= self._settings.turns.limit:
            rollout.truncated |= not reply.done
            self.end(rollout)
        else:
            self._tell(rollout, reply.messages)

    def _tell(self, rollout: RolloutState, messages: Messages) -> None:
        try:
            tokens = self._tokenizer.encode_reply(int(rollout.pieces[-1].tokens[-1]), messages)
        except Exception as error:  # noqa: BLE001 - a chat template is a program, and may raise anything
            self.end(rollout, _broken(f"the chat template cannot render the reply: {error}"))
            return
        if len(rollout.context) + len(tokens) >= self._settings.turns.max_tokens:
            rollout.messages += messages  # on the record, though the model never saw them
            rollout.truncated = True
            self.end(rollout)
        else:
            rollout.hear(messages, tokens)
            self._ask([rollout])


def _broken(error: str) -> Grade:
    return Grade(Outcome.SANDBOX_ERROR, Fault.INFRASTRUCTURE, error=error)
