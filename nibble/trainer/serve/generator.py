"""The thread that runs the engines. Other threads give it work as calls, which it makes between two tokens."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial

from nibble.env.chat.tokenizer import Tokenizer
from nibble.trainer.messages import Answer, GenerationRequest
from nibble.trainer.models.hardware import Cores, free_memory, is_out_of_memory
from nibble.trainer.serve.policies import Policies, Policy

# Why an answer was ended through no fault of the engine's.
_CLIENT_GONE, _STOPPED = CANCELLATIONS = "the client went away", "the server stopped"


@dataclass(eq=False)
class Asking:
    policy: Policy
    request: GenerationRequest
    stops: list[str]
    follows: bool  # it hears of unfinished answers too
    hear: Callable[[Answer, bool], None]  # with whether the answer is finished; called on this thread
    open: set[int] = field(default_factory=set)


class Generator:
    def __init__(
        self, policies: Policies, tokenizer: Tokenizer, cores: Cores, fail: Callable[[BaseException], None]
    ) -> None:
        self._policies, self._tokenizer, self._cores, self._fail = policies, tokenizer, cores, fail
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._asking: dict[int, Asking] = {}
        self._broken: str | None = None
        self._thread = threading.Thread(target=self._run, name="nibble-engine", daemon=True)
        self._thread.start()

    def ask(self, asking: Asking) -> None:
        self._calls.put(partial(self._add, asking))

    def cancel(self, group: int) -> None:
        self._calls.put(partial(self._end_all, group, _CLIENT_GONE))

    def hand_over(self, policy: Policy, version: int) -> None:
        """Returns once the engine has the learner's weights."""
        done: Future[None] = Future()

        def load() -> None:
            try:
                self._policies.hand_over(policy, version)
                done.set_result(None)
            except Exception as error:  # noqa: BLE001 - raised in the caller
                done.set_exception(error)

        self._calls.put(load)
        done.result()

    def close(self) -> None:
        self._calls.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            busy = [policy for policy in self._policies.values() if policy.engine.busy and not self._broken]
            self._cores.work() if busy else self._cores.rest()
            if busy and self._calls.empty():
                for policy in busy:
                    self._step(policy)
            elif call := self._calls.get():
                call()
            else:
                break
        for group in list(self._asking):
            self._end_all(group, _STOPPED)

    def _add(self, asking: Asking) -> None:
        asking.open = set(range(len(asking.request.seeds)))
        self._asking[asking.request.group] = asking
        asking.policy.engine.add(asking.request)
        if self._broken:
            self._end_all(asking.request.group, self._broken)

    def _step(self, policy: Policy) -> None:
        self._policies.activate(policy)
        try:
            finished = policy.engine.step()
        except Exception as error:  # noqa: BLE001 - every client is told, and the run is sealed with it
            if is_out_of_memory(error) and policy.engine.shrink():
                free_memory()
                return
            policy.engine.shrink()
            self._broken = f"the engine failed: {type(error).__name__}: {error}"
            for group in list(self._asking):
                self._end_all(group, self._broken)
            self._fail(error)
            return
        for answer in finished:
            self._finish(answer)
        watched = {group for group, asking in self._asking.items() if asking.follows or asking.stops}
        for answer in policy.engine.so_far(watched):
            asking = self._asking[answer.group]
            if asking.stops and self._has_reached(asking.stops, answer):
                policy.engine.end((answer.group, answer.index))
                self._finish(replace(answer, complete=True))
            elif asking.follows:
                asking.hear(answer, False)

    def _has_reached(self, stops: list[str], answer: Answer) -> bool:
        """It is asked at every token, so only the end can hold one. A token is at least a byte."""
        longest = max(len(stop.encode(errors="replace")) for stop in stops)
        end = self._tokenizer.decode(answer.tokens[-longest - 1 :])
        return any(stop in end for stop in stops)

    def _end_all(self, group: int, why: str) -> None:
        if asking := self._asking.get(group):
            for index in sorted(asking.open):
                answer = asking.policy.engine.end((group, index))
                assert answer is not None
                self._finish(replace(answer, error=why))

    def _finish(self, answer: Answer) -> None:
        asking = self._asking[answer.group]
        asking.open.remove(answer.index)
        if not asking.open:
            del self._asking[answer.group]
        asking.hear(answer, True)
