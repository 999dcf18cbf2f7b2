"""A named pipeline's submitted jobs with their answers, for clients that attach later."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

import msgspec

from nbinfer.protocol.messages import Delta, KeptJob, Submit

_FINISHED_KEPT = 100
_Job = TypeVar("_Job")


def with_job(jobs: list[_Job], job: _Job, is_finished: Callable[[_Job], bool]) -> list[_Job]:
    """Appends `job`. Now and then it forgets all but the latest finished ones."""
    if len(jobs) % _FINISHED_KEPT == 0:
        forgotten = set([id(old) for old in jobs if is_finished(old)][:-_FINISHED_KEPT])
        jobs = [old for old in jobs if id(old) not in forgotten]
    jobs.append(job)
    return jobs


class KeptJobs:
    def __init__(self) -> None:
        self.jobs: list[KeptJob] = []
        self.unfinished: dict[int, Delta] = {}  # their answers so far, by request id

    def add(self, job: KeptJob) -> Submit:
        """Returns the job's unfinished requests."""
        self.jobs = with_job(self.jobs, job, lambda old: all(answer.finish_reason for answer in old.answers))
        requests = []
        for request, answer in zip(job.submit.requests, job.answers, strict=True):
            if not answer.finish_reason:
                self.unfinished[request.id] = answer
                requests.append(msgspec.structs.replace(request, output=list(answer.tokens)))
        return msgspec.structs.replace(job.submit, requests=requests)

    def extend(self, deltas: Iterable[Delta]) -> bool:
        """Add deltas to the answers. True if any of them belongs to a kept job."""
        any_kept = False
        for delta in deltas:
            if (answer := self.unfinished.get(delta.id)) is None:
                continue
            any_kept = True
            if not answer.prompt_tokens:
                answer.prompt_tokens, answer.cached_tokens = delta.prompt_tokens, delta.cached_tokens
            answer.truncated |= delta.truncated
            answer.text += delta.text
            answer.reasoning += delta.reasoning
            answer.tokens += delta.tokens
            if delta.logprobs is not None:
                answer.logprobs = (answer.logprobs or []) + delta.logprobs
            answer.finish_reason, answer.failure = delta.finish_reason, delta.failure
            if delta.finish_reason:
                del self.unfinished[delta.id]
        return any_kept
