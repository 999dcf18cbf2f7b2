"""The public face: a model, in an engine that this process survives."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from nbinfer import upward
from nbinfer.client import eviction as residents
from nbinfer.client.adapters import choose_adapters, find_adapter
from nbinfer.client.call import Call
from nbinfer.client.classify import Classifications, classify
from nbinfer.client.connection import Connection
from nbinfer.client.event import Latch
from nbinfer.client.job import Job, Stream
from nbinfer.client.prompts import split_batch
from nbinfer.client.requests import GenerationConfigs, generation_call, scoring_call
from nbinfer.client.session import Session
from nbinfer.client.settings import Opening, read_arguments
from nbinfer.config.chat_template import ChatTemplateConfig
from nbinfer.config.checked import with_fields
from nbinfer.config.engine import EngineConfig
from nbinfer.config.generation import GenerationConfig
from nbinfer.crash_report import CrashReport
from nbinfer.display import progress
from nbinfer.errors import ConfigError, ModelError, NbinferError, PromptError
from nbinfer.model.source import hub, identity
from nbinfer.protocol.messages import Adapter, Opened, Status
from nbinfer.response import Response


class Pipeline:
    """Loads `model`, a folder or a hub id, and returns when it is ready. Keywords are fields of `EngineConfig`.

    It owns its engine until it is closed or collected, and may be used from several threads.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        backend_config: EngineConfig | None = None,
        chat_template_config: ChatTemplateConfig | None = None,
        log_level: str | int = "WARNING",
        max_log_len: int | None = None,
        **engine_fields: Any,
    ) -> None:
        self._open(read_arguments(model, backend_config, chat_template_config, log_level, max_log_len, **engine_fields))

    def _open(self, opening: Opening) -> None:
        self._config = config = opening.config
        notices = list(opening.notices)
        self._adapters = _find_adapters(config, notices.append)
        self._connection = connection = Connection(opening.message)
        # Jobs keep their pipeline alive, so it must not hold them: a cycle would delay freeing the engine.
        self.last_classifications: Classifications | None = None  # of the latest `classify`, even an interrupted one
        self._handles: weakref.WeakValueDictionary[int, Job] = weakref.WeakValueDictionary()
        weakref.finalize(self, connection.release)
        for text in notices:
            connection.notices.add(text)
        try:
            connection.open()
            self._wait_until_ready(connection.started)
            if connection.is_attached and self._is_outdated():
                self._reopen()
            if not connection.refusal:
                self._try_adapters(list(self._adapters.values()))
            if pile := residents.pile_notice(connection):
                connection.notices.add(pile)
            connection.notices.say()
        except BaseException as error:
            connection.release(wait=isinstance(error, NbinferError))
            if isinstance(error, NbinferError):
                raise error.with_traceback(None) from None
            raise
        _note_latest(self)

    def _is_outdated(self) -> bool:
        """Whether the model's name now means other files than those that this pipeline read."""
        config, opened = self._config, self._opened
        folder = hub.fetch(
            self._connection.model,
            config.revision,
            config.download_dir,
            remote_code=config.trust_remote_code,
            weights=False,
            notify=self._connection.notices.add,
        )
        return str(folder) != opened.folder or not identity.is_unchanged(folder, opened.stamp)

    def _reopen(self) -> None:
        """A named pipeline takes the new model in place, which keeps its jobs. Unfinished ones need the old model."""
        connection, restarts, stamp = self._connection, self.status().restarts, self._opened.stamp
        self._wait_until_ready(connection.restart(reopen=True))
        connection.refusal = None
        if self.status().restarts == restarts or (self._opened.stamp == stamp and self.status().unfinished):
            connection.refusal = ModelError(
                f"{connection.model} has changed, but the pipeline named {self._config.name!r} is still at work with "
                "the earlier model, and takes no new calls. Wait for pipe.jobs or cancel them, then open it again."
            )
            connection.notices.add(str(connection.refusal))

    def _catch_up(self) -> bool:
        """Take in what has been retrained since the pipeline was opened. False if only a new pipeline can."""
        if self._is_outdated():
            if not self._config.name:
                return False
            self._reopen()
        else:
            self._connection.refusal = None
        if not self._connection.refusal:
            found = _find_adapters(self._config, self._connection.notices.add)
            self._try_adapters([adapter for name, adapter in found.items() if adapter != self._adapters[name]])
            self._adapters = self._adapters | found
        self._connection.notices.say()
        return True

    def _wait_until_ready(self, start: Latch) -> None:
        with progress.loading(self._connection.status) as tick:
            start.wait(tick=tick)
        if start.error:
            raise start.error

    def infer(
        self,
        prompts: Any,
        gen_config: GenerationConfigs = None,
        do_preprocess: bool = True,
        adapter_name: str | Sequence[str | None] | None = None,
        use_tqdm: bool | None = None,
        **keywords: Any,
    ) -> Any:
        """A `Response` for one prompt; a list of them, in order, for a batch. Keywords are `GenerationConfig` fields.

        A prompt is a string (one user turn), a list of messages or a list of token ids. A bad one raises if it is
        alone; in a batch it fails only its own row.
        """
        return self._job(prompts, gen_config, do_preprocess, adapter_name=adapter_name, **keywords)._run(use_tqdm)

    __call__ = batch_infer = infer

    def submit(
        self, prompts: Any, gen_config: GenerationConfigs = None, do_preprocess: bool = True, **keywords: Any
    ) -> Job:
        """Like a call, but returns at once."""
        job = self._job(prompts, gen_config, do_preprocess, **keywords)
        job._call.is_job = True
        job._start()
        self._connection.flush()  # so that it is under way, should the kernel die next
        return job

    def map(
        self,
        data: Any,
        template: Any = None,
        gen_config: GenerationConfig | None = None,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
        truncate: bool = False,
        use_tqdm: bool | None = None,
        **keywords: Any,
    ) -> Any:
        """One answer for each row of a table, column or iterable, in order. Keywords are those of a call.

        `template` names columns, as in "Review: {text}". Rows are saved in `checkpoint` as they finish, and the same
        call later runs only the rest. After `timeout` seconds, unfinished rows end as "abort".
        """
        return upward.map_rows(self, data, template, gen_config, checkpoint, timeout, truncate, use_tqdm, keywords)

    def stream_infer(
        self,
        prompts: Any,
        sessions: Any = None,
        gen_config: GenerationConfigs = None,
        do_preprocess: bool = True,
        adapter_name: str | Sequence[str | None] | None = None,
        stream_response: bool = True,
        **keywords: Any,
    ) -> Iterator[Response]:
        """Chunks of the answers as they come, told apart by `index`. The second argument may also be `gen_config`."""
        if sessions is not None:
            first = sessions[0] if isinstance(sessions, list) and sessions else sessions
            if gen_config is not None or isinstance(first, Session | int):
                raise ConfigError(
                    "stream_infer takes no sessions. Use pipe.chat(prompt, session, stream_response=True)."
                )
            gen_config = sessions
        job = self._job(prompts, gen_config, do_preprocess, True, adapter_name=adapter_name, **keywords)
        stream = Stream(job, whole_answers=not stream_response)
        job._start()
        return stream

    def chat(
        self,
        prompt: Any,
        session: Session | None = None,
        gen_config: GenerationConfig | None = None,
        stream_response: bool = False,
        adapter_name: str | None = None,
        **keywords: Any,
    ) -> Session:
        """One turn of a conversation. Pass the returned session back for the next."""
        if not isinstance(session, Session | None):
            raise ConfigError(f"session must be what chat() returned, not {type(session).__name__}. Name gen_config=.")
        session = session or self.session()
        session._take_turn(self, prompt, gen_config, stream_response, {"adapter_name": adapter_name, **keywords})
        return session

    def session(self, gen_config: GenerationConfig | None = None) -> Session:
        """An empty conversation, with settings for the turns that bring none."""
        return Session(self, gen_config)

    def score(self, text_or_ids: Any, adapter_name: str | None = None) -> list[float]:
        """The log-probability of each token after the first. No chat template is applied."""
        prompts, is_batch = split_batch(text_or_ids)
        if is_batch and prompts:
            raise PromptError("score() takes one string or one list of token ids. For several, use get_ppl().")
        return self._scores(prompts or [[]], choose_adapters(adapter_name, self._adapters, 1))[0]

    def get_ppl(self, input_ids: Any, adapter_name: str | Sequence[str | None] | None = None) -> list[float]:
        """Each sequence's mean cross-entropy in nats. As in lmdeploy, the perplexity itself is `exp` of that."""
        prompts = split_batch(input_ids)[0]
        scores = self._scores(prompts, choose_adapters(adapter_name, self._adapters, len(prompts)))
        if not all(scores):
            raise PromptError(f"Sequence {scores.index([])} has one token, and a perplexity needs at least two.")
        return [-sum(each) / len(each) for each in scores]

    def classify(
        self,
        prompts: Any,
        labels: Sequence[str],
        adapter_name: Any = None,
        do_preprocess: bool = True,
        use_tqdm: bool | None = None,
        **keywords: Any,
    ) -> Any:
        """Each prompt's likeliest label and every label's probability: a `Classification`, or a list for a batch."""
        return classify(self, prompts, labels, adapter_name, do_preprocess, use_tqdm, **keywords)

    def get_reward_score(self, input_ids: Any) -> list[float]:
        """lmdeploy's call for reward models, which nbinfer does not run."""
        raise ModelError("get_reward_score needs a reward model, and nbinfer runs only language models. See score().")

    def serve(self, **fields: Any) -> str:
        """Answer OpenAI's API from this engine until the pipeline ends, and return the base URL."""
        return upward.serve(self, fields)

    def load_adapter(self, name: str, path: str | os.PathLike[str]) -> None:
        """Make a LoRA adapter, a folder or a hub id, available as `adapter_name`. Running requests keep theirs."""
        with_fields(self._config, {"adapters": {name: path}})  # checks both
        adapter = find_adapter(path, self._config.download_dir, self._connection.notices.add)
        self._try_adapters([adapter])
        self._adapters = self._adapters | {name: adapter}
        self._connection.notices.say()

    @property
    def adapters(self) -> list[str]:
        """The names of the loaded adapters."""
        return list(self._adapters)

    def status(self) -> Status:
        return self._connection.status()

    @property
    def backend_config(self) -> EngineConfig:
        """The settings in force, with each "auto" and None resolved."""
        folders = {name: adapter.folder for name, adapter in self._adapters.items()}
        config: EngineConfig = with_fields(self._config, self._opened.config | {"adapters": folders or None})
        return config

    @property
    def crashes(self) -> list[CrashReport]:
        """This pipeline's crash reports, oldest first."""
        return list(self._connection.crashes.values())

    @property
    def last_job(self) -> Job | None:
        """The latest call's job. After an interrupt, its `responses` hold the rows that had finished."""
        return self._handle(call) if (call := self._connection.last_call) else None

    @property
    def jobs(self) -> list[Job]:
        """The submitted jobs, oldest first; for a named pipeline, those of earlier kernels too."""
        return [self._handle(call) for call in self._connection.jobs]

    def restart(self) -> None:
        """Start over in a new engine, at the full batch size. Unfinished requests go on there."""
        self._wait_until_ready(self._connection.restart())
        self._connection.notices.say()

    def close(self) -> None:
        """End the engine and free its memory. Unfinished rows end as "abort"."""
        self._connection.close(wait=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        status = self.status()
        return f"<Pipeline {status.model}: {status.state}, {status.kernels}>"

    def _repr_html_(self) -> str:
        from nbinfer.display.answers import pipeline_html

        return pipeline_html(self)

    @property
    def _log_path(self) -> Path | None:
        return Path(self._opened.log) if self._opened.log else None

    @property
    def _opened(self) -> Opened:
        assert self._connection.opened
        return self._connection.opened

    def _job(
        self, prompts: Any, gen_config: GenerationConfigs, templated: bool, streaming: bool = False, /, **keywords: Any
    ) -> Job:
        notices = self._connection.notices
        call = self._call(prompts, gen_config, templated, streaming, keywords, notices.add)
        notices.say()
        return self._handle(call)

    def _call(
        self,
        prompts: Any,
        gen_config: GenerationConfigs,
        templated: bool,
        streaming: bool,
        keywords: dict[str, Any],
        notify: Callable[[str], None],
    ) -> Call:
        items, is_batch = split_batch(prompts)
        call = generation_call(
            items,
            gen_config,
            keywords,
            templated=templated,
            streaming=streaming,
            model=self._opened,
            notify=notify,
            adapters=self._adapters,
        )
        call.is_batch = is_batch
        return call

    def _handle(self, call: Call) -> Job:
        job = self._handles.get(id(call))
        if job is None:
            job = self._handles[id(call)] = Job(self, self._connection, call)
        return job

    def _try_adapters(self, adapters: list[Adapter | None]) -> None:
        """The engine loads an adapter on first use, so this raises if one does not fit."""
        self._scores([[0, 0]] * len(adapters), adapters)

    def _scores(self, prompts: list[Any], adapters: list[Adapter | None]) -> list[list[float]]:
        call = scoring_call(prompts, adapters)
        call.is_batch = False  # a list of floats has no place for a failed row, so one raises
        if prompts:
            Job(self, self._connection, call)._run()
        if any(row.scores is None for row in call.rows.values()):
            raise NbinferError("The pipeline was closed before the scores were ready.")
        return [row.scores or [] for row in call.rows.values()]


_open_pipelines: weakref.WeakValueDictionary[tuple[int, str], Pipeline] = weakref.WeakValueDictionary()
_opening_lock = threading.Lock()
_recent: list[weakref.ref[Pipeline]] = []


def latest() -> Pipeline | None:
    """The open pipeline that was last made, or returned by `pipeline`."""
    pipes = (ref() for ref in reversed(_recent))
    return next((pipe for pipe in pipes if pipe and pipe.status().state != "closed"), None)


def _find_adapters(config: EngineConfig, notify: Callable[[str], None]) -> dict[str, Adapter]:
    places = config.adapters or {}
    with hub.waiting_once():
        return {name: find_adapter(place, config.download_dir, notify) for name, place in places.items()}


def _note_latest(pipe: Pipeline) -> None:
    _recent[:] = [*(ref for ref in _recent if ref() not in (None, pipe)), weakref.ref(pipe)]


def pipeline(model: str | os.PathLike[str] | None = None, *args: Any, **keywords: Any) -> Pipeline:
    """Takes `Pipeline`'s arguments, but reuses the open pipeline that it made for the same model and settings.

    A model or adapter that has been retrained since, in its folder or on the hub, is loaded anew.
    """
    opening = read_arguments(model, *args, **keywords)
    key = os.getpid(), opening.message.key()
    with _opening_lock, hub.waiting_once():
        pipe = _open_pipelines.get(key)
        if pipe is None or pipe.status().state in ("closed", "failed") or not pipe._catch_up():
            if pipe:  # its variable holds it until this call returns, and the new engine needs the memory now
                residents.unload(pipe._connection)
            pipe = Pipeline.__new__(Pipeline)
            pipe._open(opening)
            _open_pipelines[key] = pipe
        _note_latest(pipe)
        return pipe
