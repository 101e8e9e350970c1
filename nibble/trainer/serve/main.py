"""Puts the server together, and takes it apart in the order that leaves every answer on the record."""

import contextlib
import signal
import socket
import tempfile
import traceback

import transformers
import uvicorn

from nibble.api.serve import Setup
from nibble.config.machine import this_machine
from nibble.core.errors import ConfigError, RunError
from nibble.core.ledger.layout import LEDGER
from nibble.env.chat.tokenizer import Tokenizer
from nibble.recording import Recorder
from nibble.trainer.messages import Notice
from nibble.trainer.models.hardware import Cores, keep_freed_memory
from nibble.trainer.orchestrator.resume import ResumePoint, find_resume_point
from nibble.trainer.serve.generator import Generator
from nibble.trainer.serve.policies import Policies
from nibble.trainer.serve.routes import make_app
from nibble.trainer.serve.trainer import Trainer

_GRACE_SECONDS = 10  # for answers under way, once the server is asked to stop


def serve(setup: Setup, listener: socket.socket, token: str | None) -> None:
    """Until SIGINT or SIGTERM. The run is sealed as `stopped`, so that it can be resumed."""
    keep_freed_memory()
    transformers.logging.disable_progress_bar()
    tokenizer, out, failures = Tokenizer(setup.model), setup.request.out, list[BaseException]()
    if tokenizer.chat is None:
        raise ConfigError("model: it has no chat template, and clients send messages; use a chat model")
    outset = find_resume_point(out) if setup.request.resume and (out / LEDGER).exists() else ResumePoint()

    def notify(notice: Notice) -> None:
        recorder.event(notice.kind, message=notice.message)

    def fail(error: BaseException) -> None:
        traceback.print_exception(error)
        failures.append(error)
        server.should_exit = True

    policies = Policies(setup, tokenizer.stop_tokens, notify)
    with Recorder(setup.request, setup.settings.monitor if setup.monitored else None, None) as recorder:
        with tempfile.TemporaryFile() as seats:
            seats.truncate(2)
            cores = [Cores(seats.fileno(), seat, this_machine().cores) for seat in range(2)]
        with contextlib.closing(Generator(policies, tokenizer, cores[0], fail)) as generator:
            trainer = Trainer(setup, policies, generator, tokenizer, recorder, outset, cores[1], fail)
            app = make_app(setup.settings, policies, tokenizer, generator, trainer, token)
            server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_GRACE_SECONDS))
            for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again when it is done
                signal.signal(number, lambda *_: setattr(server, "should_exit", True))
            host, port = listener.getsockname()[:2]
            address = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
            print(
                f"Serving {', '.join(policies)} at {address}, into {out}. Ctrl-C stops it at a checkpoint.", flush=True
            )
            with contextlib.closing(trainer):
                server.run([listener])
        trainer.responses.give_up_all("stopped")
        if failures:
            raise RunError(f"{type(failures[0]).__name__}: {failures[0]}")
        recorder.close("stopped", "the server was stopped")
