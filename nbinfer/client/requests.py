"""From a call's arguments to its requests."""

from __future__ import annotations

import os
import secrets
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from nbinfer.client.adapters import choose_adapters
from nbinfer.client.call import Call, new_id
from nbinfer.client.plain import plain_tools
from nbinfer.client.prompts import ImageReader, encode, image_reader, unread_variables
from nbinfer.config.checked import JSON_OBJECT, changed_fields, with_fields
from nbinfer.config.generation import GenerationConfig, idle_settings_notices
from nbinfer.errors import ConfigError, PromptError
from nbinfer.protocol.messages import Adapter, Delta, Failure, Opened, Request, SamplingParams
from nbinfer.vl.sizes import Size, read_processor_size

GenerationConfigs = GenerationConfig | Sequence[GenerationConfig | None] | None

_TEMPLATE_KEYWORDS = ("tools", "enable_thinking", "reasoning_effort")
_MEDIA_KEYWORDS = ("media_io_kwargs", "mm_processor_kwargs")


def generation_call(
    prompts: list[Any],
    gen_config: GenerationConfigs,
    keywords: dict[str, Any],
    *,
    templated: bool,
    streaming: bool,
    model: Opened,
    notify: Callable[[str], None],
    adapters: Mapping[str, Adapter],
) -> Call:
    fields = dict(keywords)
    chosen = choose_adapters(fields.pop("adapter_name", None), adapters, len(prompts))
    size = take_image_size(fields)
    variables = take_template_variables(fields, templated, model, notify, chosen)
    given = list(gen_config) if isinstance(gen_config, list | tuple) else [gen_config]
    if isinstance(gen_config, list | tuple) and len(given) != len(prompts):
        raise ConfigError(f"There are {len(prompts)} prompts but {len(given)} configs. Give one config, or one each.")
    places: dict[int, int] = {}  # rows often share one config, which is then checked and sent once
    configs: list[GenerationConfig] = []
    for config in given:
        if places.setdefault(id(config), len(configs)) == len(configs):
            configs.append(checked_config(config, fields, model, notify, chosen))
    call = Call([in_transit(config) for config in configs], variables, streaming)
    reader = image_reader(model)
    for index, prompt in enumerate(prompts):
        place = places[id(given[index % len(given)])]
        seed = secrets.randbits(64) if configs[place].random_seed is None else configs[place].random_seed
        options = {"settings": place, "seed": seed, "adapter": chosen[index]}
        _add(call, index, prompt, templated, configs[place].n, reader, size, **options)
    return call


def scoring_call(prompts: list[Any], adapters: list[Adapter | None]) -> Call:
    call = Call([], {}, streaming=False)
    for index, prompt in enumerate(prompts):
        _add(call, index, prompt, templated=False, samples=1, adapter=adapters[index])
    return call


def _add(
    call: Call,
    index: int,
    prompt: Any,
    templated: bool,
    samples: int,
    reader: ImageReader | None = None,
    size: Size | None = None,
    **fields: Any,
) -> None:
    problem = None
    try:
        fields |= encode(prompt, templated, reader, size)
    except PromptError as error:
        problem = Failure.of(error)
    for sample in range(samples):
        request = Request(new_id(), sample=sample, **fields)
        call.add(request, index)
        if problem:
            call.apply(Delta(request.id, finish_reason="error", failure=problem))


def take_image_size(fields: dict[str, Any]) -> Size:
    try:
        return read_processor_size(fields.pop("mm_processor_kwargs", None) or {})
    except PromptError as error:
        raise ConfigError(f"mm_processor_kwargs: {error}") from None


def take_template_variables(
    fields: dict[str, Any],
    templated: bool,
    model: Opened,
    notify: Callable[[str], None],
    adapters: Iterable[Adapter | None] = (None,),
) -> dict[str, Any]:
    for name in _MEDIA_KEYWORDS:
        if (value := fields.pop(name, None)) is not None:
            raise ConfigError(f"{name}={value!r} is not supported here. An image's part can set its max_pixels.")
    named = {name: value for name in _TEMPLATE_KEYWORDS if (value := fields.pop(name, None)) is not None}
    try:
        variables = {**(fields.pop("chat_template_kwargs", None) or {}), **named}
        variables |= {name: plain_tools(variables[name]) for name in variables.keys() & {"tools", "documents"}}
        variables = JSON_OBJECT.convert(variables)
    except (TypeError, ValueError, PromptError) as error:
        raise ConfigError(f"tools and chat_template_kwargs must be plain data, as in JSON: {error}") from None
    if variables and not templated:
        raise ConfigError(f"{', '.join(variables)} needs the chat template, which do_preprocess=False leaves out.")
    for name in unread_variables(variables, model, adapters):
        notify(f"{name} has no effect: this model's chat template does not use it.")
    return variables


def checked_config(
    config: object,
    fields: dict[str, Any],
    model: Opened,
    notify: Callable[[str], None],
    adapters: Iterable[Adapter | None],
) -> GenerationConfig:
    if not isinstance(config, GenerationConfig | None):
        raise ConfigError(
            f"gen_config must be a GenerationConfig or a list of them, not {type(config).__name__}. Several prompts "
            "go in a list, and single settings can be keywords: pipe(['a', 'b'], max_new_tokens=20)."
        )
    checked: GenerationConfig = with_fields(config or GenerationConfig(), fields)
    for name in ("stop_token_ids", "bad_token_ids", "logit_bias"):
        if (token := max(map(int, getattr(checked, name) or [0]))) >= model.vocab_size:
            raise ConfigError(f"{name} holds {token}, which is outside the vocabulary (0 to {model.vocab_size - 1}).")
    for text in idle_settings_notices(checked):
        notify(text)
    may_think = model.thinks or any(adapter and adapter.template for adapter in adapters)
    if checked.max_thinking_tokens is not None and not may_think:
        notify("max_thinking_tokens has no effect: this model writes no thought.")
    return checked


def in_transit(config: GenerationConfig) -> SamplingParams:
    fields = changed_fields(config)
    if not (processors := fields.pop("logits_processors", None)):
        return SamplingParams(fields)
    from nbinfer import user_modules

    try:
        pickled = user_modules.dumps(processors)
    except Exception as error:  # pickling runs the objects' own code
        raise ConfigError(
            f"logits_processors cannot be sent to the engine: {error}. They run in another process, so they must not "
            "refer to open files, locks or the pipeline."
        ) from error
    return SamplingParams(fields, pickled, [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)])
