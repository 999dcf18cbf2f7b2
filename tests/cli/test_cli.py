"""The command as a whole, its flags, and run, chat, ps, stop and logs. The other test_cli files share `nbinfer`."""

import argparse
import json
import os
import pty
import re
import signal
import subprocess
import sys

import pytest

from nbinfer import EngineConfig, GenerationConfig, Pipeline
from nbinfer.cli import main
from nbinfer.config.flags import FlagParser, add_flags, read_flags
from tests.support import GPTQ, all_gone, processes_of, wait_until

COMMAND = [sys.executable, "-m", "nbinfer"]
GREEDY = ["--device", "cpu", "--max-new-tokens", "12"]


def nbinfer(*arguments, status=0, **options):
    result = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result


def nbinfer_json(*arguments, **options):
    return json.loads(nbinfer(*arguments, "--json", **options).stdout)


def parse(line, parser_class=FlagParser):
    parser = parser_class()
    parser.add_argument("model")
    for config_class in (EngineConfig, GenerationConfig):
        add_flags(parser, config_class)
    options = parser.parse_args(line.split())
    return read_flags(options, EngineConfig) | read_flags(options, GenerationConfig)


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("m", {}),
        ("m --quant-policy 4 --top_p 0.5 --n 2", {"quant_policy": 4, "top_p": 0.5, "n": 2}),
        ("--do-sample m --eager_mode", {"do_sample": True, "eager_mode": True}),
        ("--do-sample False m --ignore-eos=true", {"do_sample": False, "ignore_eos": True}),
        ("m --max-new-tokens none", {"max_new_tokens": None}),
        ("m --stop-words a none --stop-words b", {"stop_words": ["a", "none", "b"]}),
        ('m --bad-token-ids 1 2 --hf-overrides {"a":1}', {"bad_token_ids": [1, 2], "hf_overrides": {"a": 1}}),
    ],
)
def test_flags_give_only_the_fields_that_were_written(line, fields):
    assert parse(line) == fields


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --quant-policy 3", "0 or 4 or 8"),
        ("m --top-k many", "an integer"),
        ("m --hf-overrides [", "a dict"),
        ("m --do-sample maybe", "true or false"),
        ("m --logits-processors f", "unrecognized"),
        ("m --return-ppl", "unrecognized"),
    ],
)
def test_a_bad_flag_is_a_usage_error(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(line, argparse.ArgumentParser)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    [
        *("", "run", "chat", "ps", "stop", "logs", "doctor", "check_env", "quarantine list", "quarantine clear"),
        *(f"crash {name}" for name in ("", "list", "show", "clean", "export", "replay", "bisect")),
    ],
)
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert "usage: nbinfer" in capsys.readouterr().out


def test_the_command_does_not_import_torch(home):
    code = "import sys; from nbinfer.cli import main; main(['ps']); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["run", "./no/such/model", "Hi"], 1, "There is no folder"),
        (["run", str(GPTQ), " "], 1, "The prompt is empty"),
        (["doctor", "--device", "tpu"], 2, "device='tpu'"),
        (["stop", "1"], 1, "nbinfer ps"),
        (["logs"], 1, "There is no log"),
        (["logs", "../x"], 1, "There is no log"),
        (["crash", "show"], 1, "no readable crash report"),
    ],
)
def test_user_errors(home, capsys, arguments, status, message):
    assert main(arguments) == status
    out, err = capsys.readouterr()
    assert message in err
    assert not out


@pytest.mark.slow
def test_run_streams_the_answer_that_json_gives_whole(home):
    answer = nbinfer_json("run", GPTQ, "Hi", *GREEDY, "--logprobs", 2)
    assert len(answer["logprobs"]) == answer["generate_token_len"] > 0
    streamed = nbinfer("run", GPTQ, "-", *GREEDY, "--n", 2, input="Hi")
    first, second = streamed.stdout.split("\n--- sample 2 ---\n")
    assert (
        first == second == re.sub(r"[\x00-\x08\x0b-\x1f\x7f]", lambda c: f"\\x{ord(c[0]):02x}", answer["text"]) + "\n"
    )
    assert "warning: A greedy choice" in streamed.stderr


@pytest.mark.slow
def test_chat_remembers_until_it_is_cleared_and_outlives_a_bad_turn(home):
    turns = ["Hi", "x y " * 400, "Hi", "/clear", "Hi", "/exit", "never read"]
    sampled = ["--do-sample", "--random-seed", 1, "--temperature", 2, "--session-len", 200, "--stop-words", "\n"]
    result = nbinfer("chat", GPTQ, *GREEDY, *sampled, input="\n".join(turns), status=1)
    first, with_history, after_clear = result.stdout.split("\n")[:-1]
    assert first == after_clear != with_history
    assert "too long" in result.stderr


@pytest.mark.slow
def test_an_interrupt_at_a_terminal_stops_only_the_answer(home):
    keyboard, terminal = pty.openpty()
    endless = ["--device", "cpu", "--ignore-eos", "--max-new-tokens", "none", "--session-len", "100000"]
    with subprocess.Popen([*COMMAND, "chat", GPTQ, *endless], stdin=terminal, stdout=subprocess.PIPE) as chat:
        os.write(keyboard, b"Hi\n/exit\n")
        chat.stdout.read(20)
        chat.send_signal(signal.SIGINT)
        chat.communicate(timeout=120)
    os.close(keyboard), os.close(terminal)
    assert chat.returncode == 0


@pytest.mark.slow
def test_ps_logs_and_stop(home):
    def shout(input_ids, logits):
        print("\x1b]0;owned\x07")
        return logits

    with Pipeline(GPTQ, device="cpu") as pipe:
        pid = pipe.status().supervisor_pid
        (entry,) = nbinfer_json("ps")
        assert (entry["supervisor_pid"], entry["owner_pid"]) == (pid, os.getpid())
        assert entry["name"] in nbinfer("ps").stdout
        with subprocess.Popen([*COMMAND, "logs", "-f", entry["name"]], stdout=subprocess.PIPE, text=True) as follower:
            assert "opening" in follower.stdout.readline()
            pipe("Hi", max_new_tokens=2, logits_processors=[shout])
            assert any("\\x1b]0;owned\\x07" in line for line in follower.stdout)
            processes = processes_of(pid)
            nbinfer("stop", entry["name"])
            assert all_gone(processes)
            assert follower.wait(120) == 0
        wait_until(lambda: pipe.status().state == "closed")
    assert nbinfer_json("ps") == []
    lines = nbinfer_json("logs", pid)["lines"]
    assert nbinfer_json("logs", "-n", 2)["lines"] == lines[-2:]
    assert "\x1b" not in nbinfer("logs", entry["name"]).stdout
