"""What the caller hears when a call has ended: an error, or one warning about its rows."""

from __future__ import annotations

from collections.abc import Iterator

from nbinfer.client.call import Call
from nbinfer.client.notices import Notices
from nbinfer.errors import EngineCrashed
from nbinfer.response import Response


def report_outcome(call: Call, notices: Notices, was_cancelled: bool = False, has_warned: bool = False) -> None:
    """Raise what ended the call or its lone prompt. Otherwise warn of stopped, failed and unparsed rows.

    A caller who cancelled the call needs no warning of that.
    """
    if error := call.error:
        if isinstance(error, EngineCrashed):
            error.responses = call.responses()
        notices.say_before(error)
        raise error.with_traceback(None)
    answers = [row.read() for row in call.rows.values()]
    notices.say(*(() if has_warned else _problems(answers)), *(() if was_cancelled else _stopped(answers)))


def _stopped(answers: list[Response]) -> Iterator[str]:
    if stopped := sum(answer.finish_reason == "abort" for answer in answers):
        which = f"{stopped} of {len(answers)} answers are" if len(answers) > 1 else "The answer is"
        yield f"{which} cut off, with finish_reason='abort': the job was cancelled, or its pipeline was closed."


def _problems(answers: list[Response]) -> Iterator[str]:
    if failed := [answer for answer in answers if answer.error is not None]:
        yield (
            f"{len(failed)} of {len(answers)} rows failed, and have finish_reason='error'. "
            f"The first is row {failed[0].index}: {failed[0].error}"
        )
    if thinking := sum(answer.ran_out_thinking for answer in answers):
        yield ran_out_thinking(thinking, len(answers))
    if unparsed := [answer for answer in answers if answer.parse_error and answer.finish_reason in ("stop", "length")]:
        which = f"{len(unparsed)} of {len(answers)} answers have no parsed value. The first is row {unparsed[0].index}:"
        yield f"{which if len(answers) > 1 else 'The answer has no parsed value.'} {unparsed[0].parse_error}"


def ran_out_thinking(rows: int, total: int) -> str:
    which = f"In {rows:,} of {total:,} rows, the model" if total > 1 else "The model"
    return (
        f"{which} ran out of tokens while thinking, and gave no answer. Raise max_new_tokens, or set "
        "max_thinking_tokens below it."
    )
