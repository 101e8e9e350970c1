"""Pickles the user's code for the worker processes, so that they run the same code that was fingerprinted."""

import contextlib
import pickle
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType

import cloudpickle

from nibble.core.fingerprint import differences, env_fingerprint, is_user_module
from nibble.env.environments import Environments, roots
from nibble.env.rewards.loading import RewardError


@dataclass(frozen=True)
class PickledEnvironments:
    pickled: bytes
    expected: bytes | None  # the env manifest, when the grader has to import the user's files for itself

    def unpack(self) -> Environments:
        environments: Environments = pickle.loads(self.pickled)
        if self.expected is not None:
            changes = differences(self.expected, env_fingerprint(**roots(environments)).manifest)
            if changes:
                raise RewardError(
                    f"importing it again gives other code than this process holds ({changes[0]}); "
                    "restart Python, and set the module's values in the module itself"
                )
        return environments


def by_value(function: object) -> bytes:
    try:
        with _user_modules_by_value():
            pickled: bytes = cloudpickle.dumps(function)
    except Exception as error:
        raise RewardError(f"cannot be sent to the trainer's processes ({error}); have it use plain values") from error
    return pickled


def pack(environments: Environments) -> PickledEnvironments:
    """Pickles the environments for worker processes. Raises `RewardError` if they cannot be pickled.

    The user's modules are pickled by value if possible, since importing them would pick up later edits. Otherwise the
    result carries the code's fingerprint, which the worker checks after importing them.
    """
    with contextlib.suppress(Exception), _user_modules_by_value():  # pickling runs the user's code
        return PickledEnvironments(cloudpickle.dumps(environments), None)
    try:
        return PickledEnvironments(cloudpickle.dumps(environments), env_fingerprint(**roots(environments)).manifest)
    except Exception as error:
        raise RewardError(
            f"cannot be sent to a grader process ({error}); create locks, files and clients inside the "
            "function, or move the reward to a module of its own"
        ) from error


@contextlib.contextmanager
def _user_modules_by_value() -> Iterator[None]:
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = {
        module
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType)
        and name not in registered
        and getattr(module, "__name__", None) == name
        and is_user_module(module)
    }
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
