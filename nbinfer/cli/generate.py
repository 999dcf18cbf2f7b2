"""nbinfer run and chat."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module

from nbinfer.cli.commands import Commands, open_pipeline
from nbinfer.cli.output import remark, say, say_json
from nbinfer.client import prompts
from nbinfer.config.flags import add_flags, read_flags
from nbinfer.config.generation import GenerationConfig
from nbinfer.display.frontend import write_answer
from nbinfer.errors import NbinferError, PromptError
from nbinfer.response import Response

_CHAT_HELP = "/clear forgets the conversation, and /exit or Ctrl-D ends it. Ctrl-C stops an answer."


def declare(commands: Commands) -> None:
    run = commands.add_on_model("run", _run)
    add_flags(run, GenerationConfig)
    add_flags(commands.add_on_model("chat", _chat, json=False), GenerationConfig)
    run.add_argument("prompt", metavar="PROMPT", help="one user turn; - reads it from standard input")


def _run(options: Namespace) -> None:
    """Answer one prompt, as a stream."""
    prompt = _read_input() if options.prompt == "-" else options.prompt
    prompts.encode(prompt, templated=True)  # so that a bad prompt does not wait for the model to load
    config = GenerationConfig(**read_flags(options, GenerationConfig))
    with open_pipeline(options) as pipe:
        if options.json:
            response = pipe(prompt, config)
            _require_whole(response)
            say_json(asdict(response))
        else:
            print_stream(pipe.stream_infer(prompt, gen_config=config))


def _chat(options: Namespace) -> int:
    """Hold a conversation, one line for each turn.

    /clear forgets it, and /exit or Ctrl-D ends it. Ctrl-C stops an answer.
    """
    config = GenerationConfig(**read_flags(options, GenerationConfig))
    interactive, failed = sys.stdin.isatty(), False
    with open_pipeline(options) as pipe:
        session = pipe.session(config)
        for line in _typed_lines() if interactive else _piped_lines():
            if line == "/exit":
                break
            if line == "/clear":
                session = pipe.session(config)
            elif line:
                try:
                    print_stream(session(line, stream_response=True))
                except KeyboardInterrupt:
                    if not interactive:
                        raise
                    session.generator = iter(())  # dropping the stream cancels it
                except NbinferError as error:
                    if pipe.status().state in ("failed", "closed"):
                        raise
                    hint = " /clear starts a new conversation." * (isinstance(error, PromptError) and interactive)
                    remark(f"nbinfer: error: {error}{hint}")
                    failed = True
    return int(failed and not interactive)


def print_stream(chunks: Iterable[Response]) -> None:
    """Print the first sample as it comes, and any others after it. A thought goes to standard error."""
    for number, sample in sorted(write_answer(chunks).items()):
        _require_whole(sample)
        if number:
            say(f"\n--- sample {number + 1} ---")
            remark(sample.reasoning or "", end="\n\n" if sample.reasoning else "")
            say(sample.text)


def _require_whole(response: Response) -> None:
    if response.finish_reason == "abort":
        raise NbinferError("The pipeline was stopped, as by `nbinfer stop`, before the answer was whole.")


def _read_input() -> str:
    try:
        return sys.stdin.read()
    except UnicodeDecodeError as error:
        raise PromptError(
            f"Standard input is not valid {error.encoding}. Convert it, with iconv for instance."
        ) from None


def _piped_lines() -> Iterator[str]:
    for line in sys.stdin.buffer:
        yield line.decode(sys.stdin.encoding, errors="surrogateescape").strip()  # bad bytes then fail only their turn


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import_module("readline")  # gives input() editing and history
    remark(_CHAT_HELP)
    while True:
        try:
            yield input(">>> ").strip()
        except EOFError:
            return say("")
