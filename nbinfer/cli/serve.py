"""nbinfer serve."""

from __future__ import annotations

import json
import os
import signal
import time
from argparse import SUPPRESS, ArgumentParser, Namespace
from contextlib import closing, suppress
from typing import Any

from nbinfer.cli.commands import Commands
from nbinfer.cli.output import remark, say, warn
from nbinfer.client.pipeline import Pipeline, releasing
from nbinfer.config.chat_template import ChatTemplateConfig
from nbinfer.config.engine import EngineConfig
from nbinfer.config.flags import add_flags, read_flags
from nbinfer.config.lmdeploy_fields import LMDEPLOY_ENGINE_FIELDS
from nbinfer.errors import ConfigError
from nbinfer.server.config import ServerConfig

_LMDEPLOY = "lmdeploy_"  # the start of the names under which the parser keeps lmdeploy's own flags
_REFUSED = {
    "proxy-url": "there is no proxy; use --dp for several engines",
    **dict.fromkeys(("allow-credentials", "allow-methods", "allow-headers"), "--allow-origins is all that CORS needs"),
    **dict.fromkeys(
        ("speculative-algorithm", "speculative-draft-model", "speculative-num-draft-tokens"),
        "nbinfer runs no draft model; see --speculative-tokens",
    ),
}


def declare(commands: Commands) -> None:
    parser = commands.add("serve", _serve, json=False)
    parser.add_argument(
        "words", metavar="MODEL", nargs="+", help="a folder or a hub id; `api_server MODEL` is the same"
    )
    parser.add_argument("--chat-template", metavar="FILE", help="a ChatTemplateConfig, as JSON")
    add_flags(parser, ServerConfig)
    add_flags(parser, EngineConfig)
    _add_lmdeploys_flags(parser)


def _add_lmdeploys_flags(parser: ArgumentParser) -> None:
    parser.conflict_handler = "resolve"  # --backend gets more values
    group = parser.add_argument_group("lmdeploy's spellings")
    group.add_argument("--server-name", metavar="TEXT", help="the same as --host")
    group.add_argument("--server-port", metavar="N", type=int, help="the same as --port")
    group.add_argument(
        "--backend", metavar="TEXT", help="auto, native or transformers; turbomind and pytorch mean auto"
    )
    group.add_argument("--reasoning-parser", help=SUPPRESS)
    for name in (*LMDEPLOY_ENGINE_FIELDS, "log_level", "max_log_len"):
        flag = "--" + name.strip("_").replace("_", "-")
        group.add_argument(flag, dest=_LMDEPLOY + name, type=_plain, nargs="?", const=True, help=SUPPRESS)
    for name in _REFUSED:
        group.add_argument(f"--{name}", dest=name, nargs="*", help=SUPPRESS)


def _plain(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text


def _serve(options: Namespace) -> None:
    """Answer OpenAI's API over HTTP, until Ctrl-C.

    The base URL is printed when the model is ready. NBINFER_API_KEY may stand in for --api-keys.
    """
    from nbinfer.server import background
    from nbinfer.server.model import ServedModel

    name, engine_fields = _model(options.words), _engine_fields(options)
    config = _server_config(options, name)
    background.require_setup(config)
    # A port that is taken should not wait for the model to load.
    with closing(background.listen(config.host, background.port_of(config))) as listener:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with releasing(Pipeline(name, **engine_fields)) as pipe:
            server = background.Server(ServedModel(pipe.client, config), listener)
            if server.warning:
                warn(server.warning)
            remark(f"Serving {config.model_name}. Ctrl-C stops. The base URL:")
            say(server.url)
            with suppress(KeyboardInterrupt):
                while not server.is_ending:
                    time.sleep(0.2)
                    pipe.client.notices.say()
            server.stop()


def _model(words: list[str]) -> str:
    match words:
        case ["api_server", model] | [model] if model != "api_server":
            return model
    raise ConfigError("Give one model: nbinfer serve MODEL, or nbinfer serve api_server MODEL.")


def _server_config(options: Namespace, model: str) -> ServerConfig:
    fields = read_flags(options, ServerConfig)
    for name, value in (("host", options.server_name), ("port", options.server_port)):
        if value is not None and fields.setdefault(name, value) != value:
            raise ConfigError(f"--{name} is given twice, once in lmdeploy's spelling. Give only one.")
    fields.setdefault("model_name", model)
    fields.setdefault("api_keys", os.environ.get("NBINFER_API_KEY"))
    return ServerConfig(**fields)


def _engine_fields(options: Namespace) -> dict[str, Any]:
    given = {name: value for name, value in vars(options).items() if value is not None}
    for name in given.keys() & _REFUSED.keys():
        raise ConfigError(f"--{name} is not supported: {_REFUSED[name]}. Leave it out.")
    if options.reasoning_parser:
        warn("--reasoning-parser has no effect: the chat template shows how a model marks its thoughts.")
    fields = read_flags(options, EngineConfig)
    fields |= {name.removeprefix(_LMDEPLOY): value for name, value in given.items() if name.startswith(_LMDEPLOY)}
    if options.backend not in (None, "turbomind", "pytorch"):
        fields["backend"] = options.backend
    if template := options.chat_template:
        is_name = template.isidentifier() and not os.path.exists(template)
        fields["chat_template_config"] = (ChatTemplateConfig if is_name else ChatTemplateConfig.from_json)(template)
    return fields
