"""The rich forms of pipelines, answers, batches, jobs and conversations. Each has a bounded size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from nbinfer.config.engine import EngineConfig
from nbinfer.crash_report import CrashReport
from nbinfer.display import markup
from nbinfer.display.markup import AMBER, BLUE, GREEN, GREY, RED, Html
from nbinfer.protocol.messages import Status
from nbinfer.response import Response
from nbinfer.wording import clipped, count, first_line, joined, model_name, size

STATE_COLOURS = {"ready": GREEN, "starting": AMBER, "restarting": AMBER, "failed": RED}
_FINISH_COLOURS = {"stop": GREEN, "length": GREY, "abort": AMBER, "error": RED, None: BLUE}
_EDGE_ROWS = 5  # shown at each end of a long batch
_FAILED_ROWS = 3  # shown too, wherever they are
_ROW_CHARACTERS, _ANSWER_CHARACTERS = 300, 20_000
_SAMPLES, _TURNS = 8, 10


def pipeline_html(status: Status, config: EngineConfig, crashes: Sequence[CrashReport]) -> Html:
    settings = joined(
        config.device,
        config.dtype,
        config.quantization or (config.model_format != "hf" and config.model_format),
        config.session_len and f"context of {config.session_len:,}",
        config.name and f"named {config.name!r}",
    )
    cache = joined(
        status.cache_tokens and count(status.cache_tokens, "token"),
        config.quant_policy and f"{config.quant_policy}-bit",
        config.enable_prefix_caching and "shares prefixes",
    )
    facts = [
        ("Model", settings),
        ("Kernels", status.kernels),
        ("Cache", cache),
        ("Engine", engine_line(status)),
        *replica_facts(status),
        ("Last crash", clipped(crashes[-1].summary, _ROW_CHARACTERS) if crashes else ""),
    ]
    return markup.card(STATE_COLOURS.get(status.state, GREY), heading(status), markup.facts(facts))


def heading(status: Status) -> Html:
    state = markup.badge(status.state, STATE_COLOURS.get(status.state, GREY))
    return markup.line(markup.bold(model_name(status.model)), " ", state)


def engine_line(status: Status) -> str:
    return joined(
        processes(status),
        status.engine_pid and status.memory_bytes and size(status.memory_bytes),
        f"{count(status.tokens_generated, 'token')} generated",
        status.unfinished and f"{count(status.unfinished, 'request')} unfinished",
        status.restarts and count(status.restarts, "restart"),
    )


def processes(status: Status) -> str:
    if len(status.engine_pids) > 1:
        return count(len(status.engine_pids), "process", "processes")
    return f"pid {status.engine_pid}" if status.engine_pid else ""


def replica_facts(status: Status) -> list[tuple[str, str]]:
    """A line for each replica and for each rank, where there are several."""
    facts = []
    for number, replica in enumerate(status.replicas):
        ranks = [
            joined(f"pid {rank.pid}", rank.device, rank.memory_bytes and size(rank.memory_bytes))
            for rank in replica.ranks
        ]
        if len(status.replicas) > 1:
            work = replica.requests and count(replica.requests, "request"), count(replica.tokens_generated, "token")
            restarts = replica.restarts and count(replica.restarts, "restart")
            facts.append((f"Replica {number}", joined(replica.state, len(ranks) == 1 and ranks[0], *work, restarts)))
        if len(ranks) > 1:
            facts += [(f"Rank {place}", line) for place, line in enumerate(ranks)]
    return facts


def response_html(response: Response, *notes: object) -> Html:
    samples = response.samples or [response]
    parts: list[str] = []
    for sample in samples[:_SAMPLES]:
        usage = joined(
            len(samples) > 1 and f"sample {sample.sample + 1} of {len(samples)}",
            count(sample.generate_token_len, "token"),
            sample.input_token_len and f"prompt of {sample.input_token_len:,}",
            sample.cached_tokens and f"{sample.cached_tokens:,} cached",
            _ending(sample),
            *notes,
        )
        limit = _ANSWER_CHARACTERS // len(samples[:_SAMPLES])
        parts += [_thought(sample, limit), _answer(sample, limit), markup.footnote(usage)]
    return markup.card(_FINISH_COLOURS.get(response.finish_reason, GREY), *parts)


def _thought(response: Response, limit: int) -> Html:
    """In view until the answer begins, and folded away after that."""
    if not response.reasoning:
        return Html()
    thought = markup.tag("div", "opacity:0.7", markup.prose(clipped(response.reasoning, limit)))
    return markup.folded("Thought", thought) if response.text else markup.join(markup.footnote("Thought"), thought)


def _ending(response: Response) -> str | None:
    if response.ran_out_thinking:
        return "cut off at the token limit while thinking"
    if response.parse_error and response.finish_reason == "stop":
        return clipped(" ".join(response.parse_error.split()), _ROW_CHARACTERS)
    words = {"stop": None, "length": "cut off at the token limit", "abort": "stopped", "error": "failed"}
    return words.get(response.finish_reason or "")


def _answer(response: Response, limit: int) -> Html:
    problem = first_line(response.error, _ROW_CHARACTERS)
    return markup.join(markup.prose(clipped(response.text, limit)), problem and markup.faint(problem))


def batch_html(responses: Sequence[Response]) -> Html:
    return markup.root(_rows(responses), markup.footnote(_totals(responses)))


def batch_text(responses: Sequence[Response]) -> str:
    lines = [f"[{_totals(responses)}]"]
    for place in shown_places(responses):
        if place is None:
            lines.append("…")
        else:
            row = responses[place]
            words = clipped(row.error or row.text, _ROW_CHARACTERS)
            lines.append(f"{row.index}  {row.finish_reason or 'unfinished'}  {words!r}")
    return "\n".join(lines)


def _totals(responses: Sequence[Response]) -> str:
    endings = Counter(response.finish_reason for response in responses)
    tokens = sum(sample.generate_token_len for response in responses for sample in response.samples or [response])
    labels = {"error": "failed", "abort": "stopped", "length": "cut off at the token limit", None: "unfinished"}
    unusual = (f"{endings[reason]:,} {label}" for reason, label in labels.items() if endings[reason])
    return joined(count(len(responses), "row"), count(tokens, "token"), *unusual)


def shown_places(responses: Sequence[Any]) -> list[int | None]:
    """Both ends and the first failures, with None for each gap."""
    everything = range(len(responses))
    failed = [place for place in everything if responses[place].error][:_FAILED_ROWS]
    places: list[int | None] = []
    previous = -1
    for place in sorted({*everything[:_EDGE_ROWS], *everything[-_EDGE_ROWS:], *failed}):
        places += range(previous + 1, place + 1) if place - previous <= 2 else [None, place]
        previous = place
    return places


def _rows(responses: Sequence[Response]) -> Html:
    def cells(row: Response) -> list[str]:
        ending = markup.badge(row.finish_reason or "unfinished", _FINISH_COLOURS.get(row.finish_reason, GREY))
        others = markup.footnote(f"and {count(len(row.samples) - 1, 'other sample')}") if row.samples else ""
        said = _thought(row, _ROW_CHARACTERS), _answer(row, _ROW_CHARACTERS)
        answer = markup.tag("div", "max-width:50em;max-height:7.5em;overflow:auto", *said)
        return [str(row.index), markup.join(answer, others), f"{row.generate_token_len:,}", ending]

    rows = [["…", "", "", ""] if place is None else cells(responses[place]) for place in shown_places(responses)]
    return markup.table(["", "text", "tokens", "finish"], rows) if rows else Html()


def job_html(responses: Sequence[Response]) -> Html:
    endings = Counter(response.finish_reason for response in responses)
    state, colour = ("running", BLUE) if endings[None] else ("stopped", AMBER) if endings["abort"] else ("done", GREEN)
    if state == "done" and endings["error"]:
        state, colour = ("failed", RED) if endings["error"] == len(responses) else ("done", AMBER)
    finished = len(responses) - endings[None] - endings["abort"]
    progress = markup.bar(finished / len(responses) if responses else 1, colour)
    return markup.card(
        colour,
        markup.line(markup.bold("Job"), " ", markup.badge(state, colour)),
        markup.line(progress, _totals(responses)),
        markup.folded("Rows", _rows(responses)),
    )


def session_html(system: str | None, history: Sequence[tuple[Any, str]]) -> Html:
    said = [("system", system)] if system else []
    if len(history) > _TURNS:
        said.append(("…", count(len(history) - _TURNS, "earlier turn")))
    for prompt, answer in history[-_TURNS:]:
        is_messages = isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt)
        messages = prompt[-_TURNS:] if is_messages else [{"role": "user", "content": prompt}]
        said += [(str(message.get("role")), str(message.get("content"))) for message in messages]
        said.append(("assistant", answer))
    turns = markup.facts((role, markup.prose(clipped(text, _ANSWER_CHARACTERS // _TURNS))) for role, text in said)
    return markup.card(GREY, turns if said else markup.faint("An empty conversation"))
