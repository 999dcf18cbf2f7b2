"""Models by name. ModelScope is a stand-in with its real call's signature; the Hugging Face hub is a local server."""

import json
import os
import signal
import subprocess
import sys
import warnings
from functools import partial

import psutil
import pytest

import nbinfer
from nbinfer import ConfigError, EngineConfig, ModelError, NbinferWarning, Pipeline, pipeline
from nbinfer.client.adapters import find_adapter
from nbinfer.model.source import identity
from nbinfer.model.source.hub import fetch, waiting_once
from nbinfer.model.support import require_runnable
from tests.mock_hub import files_of
from tests.support import AWQ, DATA, GPTQ, ROOT, expected_cases

QV, ALL = DATA / "qwen2-lora-r8-qv", DATA / "qwen2-lora-r4-all"
READ = files_of(GPTQ) | {"chat_template.jinja": b"{{ messages[0].content }}"}
del READ["expected.json"]
FILES = READ | {"merges.txt": b"a b", "model.pth": b"x", "onnx/config.json": b"{}", "consolidated.safetensors": b"x"}
AT_A_COMMIT = "/[0-9a-f]{40}"


def fetched(model="lab/tiny", revision=None, **options):
    return fetch(model, revision, None, **options)


def holds(folder, files):
    return {name: (folder / name).read_bytes() for name in files} == files


def answers_as(pipe, folder, **fields):
    case = expected_cases(folder)[1]
    return pipe(case["input_ids"], max_new_tokens=4, **fields).token_ids == case["greedy"][:4]


@pytest.mark.parametrize(
    "refused",
    ["nothing", f"/api/.*{AT_A_COMMIT}", "/api/", AT_A_COMMIT],
    ids=["hub", "no listing at a commit", "no listing", "nothing at a commit"],
)
def test_any_mirror_serves_what_is_needed_once_and_then_a_new_revision(hub, refused, monkeypatch):
    hub.faults[refused] = 404
    hub.push("lab/tiny", FILES)
    progress = []
    first = fetched(on_progress=lambda *sizes: progress.append(sizes), notify=pytest.fail)
    assert holds(first, READ) and sorted(hub.downloaded) == sorted([*READ, "merges.txt"])
    assert progress and all(done <= total for done, total in progress)
    hub.downloaded.clear()
    hub.asked.clear()
    assert fetched() == first and not hub.downloaded and len(hub.asked) <= 2
    hub.push("lab/tiny", newer := FILES | {"model.safetensors": (AWQ / "model.safetensors").read_bytes()})
    assert holds(second := fetched(), {name: newer[name] for name in READ}) and holds(first, READ)
    assert hub.downloaded == ["model.safetensors"]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.asked.clear()
    assert fetched(notify=pytest.fail) == second and not hub.asked


@pytest.mark.parametrize("status", [None, 503, 429, 401], ids=["hangs", "down", "busy", "login expired"])
def test_without_the_hub_the_cache_serves_and_nothing_is_retried(hub, status, monkeypatch):
    hub.push("lab/tiny", FILES)
    folder, notices = fetched(), []
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1")
    hub.faults["."] = status
    hub.asked.clear()
    assert fetched(notify=notices.append) == folder and len(hub.asked) <= (2 if status else 1)
    assert len(notices) == 1 and "the cached copy is used" in notices[0]
    with pytest.raises(ModelError, match=r"could not be downloaded from Hugging Face\. Check the name and the network"):
        fetched("lab/other")


def test_a_silent_hub_is_waited_for_once_and_asked_again_the_next_time(hub, monkeypatch):
    names = ["lab/one", "lab/two"]
    for name in names:
        hub.push(name, FILES)
    folders, notices = list(map(fetched, names)), []
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1")
    hub.faults["."] = None
    hub.asked.clear()
    with waiting_once():
        assert [fetched(name, notify=notices.append) for name in names] == folders
    assert len(hub.asked) == 1 and len(notices) == 2
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "60")
    hub.faults.clear()
    assert hub.push("lab/two", FILES) == fetched("lab/two").name


def test_a_failed_update_is_an_error_and_leaves_the_old_revision_for_offline_use(hub, monkeypatch):
    hub.push("lab/tiny", FILES)
    old = fetched()
    hub.push("lab/tiny", FILES | {"model.safetensors": b"new"})
    hub.faults["model.safetensors"] = 403
    with pytest.raises(ModelError, match="could not be downloaded"):
        fetched()
    monkeypatch.setenv("TRANSFORMERS_OFFLINE", "1")
    assert fetched() == old


@pytest.mark.parametrize("refused", ["nothing", "/api/"])
def test_a_half_filled_cache_is_completed(hub, refused):
    hub.faults[refused] = 404
    hub.push("lab/tiny", FILES)
    folder = fetched()
    for name in ("chat_template.jinja", "generation_config.json", "model.safetensors"):
        (folder / name).unlink()
        assert holds(fetched(), READ)


def test_a_cache_that_lacks_only_unread_files_costs_one_request(hub):
    hub.push("lab/tiny", FILES | {"model.fp32.safetensors": b"x"})
    folder = fetched()
    for name in ("merges.txt", "model.fp32.safetensors"):
        (folder / name).unlink()
    hub.asked.clear()
    assert fetched() == folder and len(hub.asked) == 1


@pytest.mark.slow
def test_offline_what_transformers_has_cached_is_enough(hub, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    from tests.engine.harness import tiny_model

    tiny_model(tmp_path / "saved", "llama", shard_size="300KB")
    files = files_of(tmp_path / "saved") | {"trainer_state.json": b"{}", "extra.safetensors": b"x"}
    del files["tokenizer_config.json"]
    hub.push("lab/tiny", files)
    script = "import transformers as t\nfor c in t.AutoModelForCausalLM, t.AutoTokenizer: c.from_pretrained('lab/tiny')"
    subprocess.run([sys.executable, "-c", script], check=True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert nbinfer.check("lab/tiny", device="cpu").problems == []
    next(fetched().glob("model-*.safetensors")).unlink()
    with pytest.raises(ModelError, match=r"cached copy lacks some of the weights\. HF_HUB_OFFLINE"):
        fetched()


def test_a_revision_is_kept_to_and_a_wrong_one_is_named(hub):
    commit = hub.push("lab/tiny", FILES)
    hub.push("lab/tiny", files_of(AWQ))
    hub.faults[f"/api/.*{AT_A_COMMIT}"] = 404
    assert holds(fetched(revision=commit), READ)
    with pytest.raises(ModelError, match="RevisionNotFound"):
        fetched(revision="v2")


def test_a_model_in_a_subfolder(hub):
    hub.push("lab/tiny", files_of(GPTQ, "4bit/") | files_of(AWQ, "awq/") | {"README.md": b"x"})
    with pytest.raises(ModelError, match="Name one of its subfolders: 'lab/tiny/4bit', 'lab/tiny/awq'"):
        fetched()
    assert nbinfer.check("lab/tiny/awq", device="cpu").format == "awq"
    assert identity.digest(fetched("lab/tiny/4bit")) == identity.digest(GPTQ)


@pytest.mark.parametrize("refused", ["nothing", "/api/"])
def test_code_is_downloaded_only_if_trusted(hub, refused):
    hub.faults[refused] = 404
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "lab/code--shared.Model"}
    config = json.dumps(json.loads(FILES["config.json"]) | {"auto_map": classes}).encode()
    hub.push("lab/tiny", FILES | {"config.json": config, "own.py": b"from .helper import x", "helper.py": b"x = 1"})
    hub.push("lab/code", {"config.json": b"{}", "shared.py": b"y = 2"})
    for trusted, code in ((False, set()), (True, {"own.py", "helper.py", "shared.py"})):
        fetched(remote_code=trusted)
        assert {name for name in hub.downloaded if name.endswith(".py")} == code


def test_an_adapters_base_is_taken_at_the_revision_that_it_names(hub, home):
    first = hub.push("lab/tiny", files_of(GPTQ))
    hub.push("lab/tiny", files_of(AWQ))
    for revision, base, warnings_due in ((first, GPTQ, 0), ("unsloth", AWQ, 0), ("gone", AWQ, 1)):
        config, notices = {"base_model_name_or_path": "lab/tiny", "revision": revision}, []
        hub.push("lab/lora", files_of(QV) | {"adapter_config.json": json.dumps(config).encode()})
        folder = fetched("lab/lora", notify=notices.append)
        assert holds(folder, {"model.safetensors": files_of(base)["model.safetensors"]})
        assert len(notices) == warnings_due


def test_an_adapter_is_refreshed_with_its_template(hub):
    hub.push("lab/lora", files_of(QV))
    assert find_adapter("lab/lora", None).digest == find_adapter(QV, None).digest
    hub.push("lab/lora", files_of(ALL) | {"chat_template.jinja": b"{{ messages }}"})
    newer = find_adapter("lab/lora", None)
    assert newer.digest == find_adapter(ALL, None).digest and newer.template
    hub.faults["."] = 500
    assert find_adapter("lab/lora", None) == newer


def test_an_adapters_repository_means_its_base_with_the_adapter(hub, home):
    config = json.loads((QV / "adapter_config.json").read_text()) | {"base_model_name_or_path": "lab/tiny"}
    # Weights beside it are not the base: they may have the adapter merged in.
    hub.push("lab/lora", files_of(AWQ) | files_of(QV) | {"adapter_config.json": json.dumps(config).encode()})
    with pytest.raises(ModelError, match="lab/lora holds an adapter for lab/tiny"):
        fetched("lab/lora")
    hub.push("lab/tiny", files_of(GPTQ))
    assert nbinfer.check("lab/lora", device="cpu").format == "gptq"
    with pipeline("lab/lora", device="cpu") as pipe:
        assert answers_as(pipe, QV) and pipeline("lab/lora", device="cpu") is pipe


@pytest.mark.slow
def test_a_pipeline_keeps_its_revision_through_crashes_and_a_rerun_gets_the_new_one(hub, tmp_path):
    hub.push("lab/tiny", files_of(GPTQ))
    settings = {"device": "cpu", "download_dir": tmp_path / "models"}
    with pipeline("lab/tiny", **settings) as old:
        assert pipeline("lab/tiny", **settings) is old
        hub.push("lab/tiny", files_of(AWQ))
        with pipeline("lab/tiny", **settings) as new:
            assert answers_as(new, AWQ) and old.status().state == "unloaded"
        assert answers_as(old, GPTQ)
        with warnings.catch_warnings(action="ignore", category=NbinferWarning):
            for process in ("engine_pid", "supervisor_pid"):
                os.kill(getattr(old.status(), process), signal.SIGKILL)
                assert answers_as(old, GPTQ)
        old.restart()
        assert answers_as(old, GPTQ)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::nbinfer.NbinferWarning")
def test_a_replay_runs_the_commit_that_crashed_even_if_it_must_download_it_again(hub, home):
    hub.push("lab/tiny", FILES)
    with Pipeline("lab/tiny", device="cpu") as pipe:
        os.kill(pipe.status().engine_pid, signal.SIGKILL)
        pipe("Hi", max_new_tokens=1)
    weights = fetched() / "model.safetensors"
    hub.push("lab/tiny", FILES | {"model.safetensors": b"would not load"})
    for _ in ("cached", "deleted"):
        done = subprocess.run([sys.executable, "-m", "nbinfer", "crash", "replay"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        weights.unlink()


COLAB = """
import builtins, os, signal, sys, types
colab = sys.modules["google.colab"] = types.ModuleType("google.colab")
colab.userdata = types.SimpleNamespace(get={"HF_TOKEN": input()}.get)
sys.modules["google.colab.errors"] = types.SimpleNamespace(Error=OSError)
builtins.get_ipython = lambda: "<google.colab._shell.Shell>"

import nbinfer, psutil
def telling(input_ids, logits):
    print(os.environ["HF_TOKEN"], flush=True)
    os.kill(os.getpid(), signal.SIGSEGV)
with nbinfer.Pipeline("lab/tiny", device="cpu") as pipe:
    status = pipe.status()
    print([psutil.Process(pid).cmdline() for pid in (status.supervisor_pid, status.engine_pid)])
    print([path.read_text() for path in nbinfer.system.folders.home().glob("running/*.json")])
    job = pipe.submit("Hi", logits_processors=[telling])
    while not pipe.crashes:
        pipe.client.flush()
    print("crashed", pipe.crashes, "HF_TOKEN" in os.environ)
"""


@pytest.mark.slow
def test_a_colab_secret_opens_a_gated_model_and_is_written_nowhere(hub, home):
    hub.token = "hf_" + "Secret" * 5
    hub.push("lab/tiny", FILES)
    done = subprocess.run([sys.executable, "-c", COLAB], input=hub.token, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.endswith("False\n"), done.stderr
    written = [path.read_bytes() for path in home.rglob("*") if path.is_file()]
    assert len(written) >= 2 and hub.token.encode() not in b"".join(written) + (done.stdout + done.stderr).encode()


@pytest.mark.slow
def test_the_demo_downloads_into_an_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    monkeypatch.delenv("HF_HUB_OFFLINE")
    output = subprocess.check_output([sys.executable, ROOT / "examples" / "demo.py"], text=True)
    assert all(words in output for words in ("SIGKILL", "are the same as")) and "reference" not in output
    assert list(tmp_path.rglob("model.safetensors"))


def test_a_name_that_is_neither_a_folder_nor_on_the_hub(hub, monkeypatch):
    monkeypatch.chdir(GPTQ.parent)
    with pytest.raises(ModelError, match=f"not a folder here.*Hugging Face. Did you mean {GPTQ}"):
        Pipeline("qwen2-gptq-int")
    with pytest.raises(ModelError, match="There is no folder"):
        Pipeline(f"{GPTQ.name}/runs/last")


MODELSCOPE = """
import os, time
print("It greets.")
def snapshot_download(model_id, revision, cache_dir, local_files_only=False, **patterns):
    with open(cache_dir, "a") as calls:
        print(model_id, revision, local_files_only, os.getpid(), file=calls)
    if revision in ("down", "hangs") and not local_files_only:
        time.sleep(600 * (revision == "hangs"))
        raise ConnectionError
    return %r
"""


def test_modelscope_is_asked_from_a_child_and_else_its_cache_serves(tmp_path, monkeypatch):
    calls = tmp_path / "calls"
    (tmp_path / "modelscope.py").write_text(MODELSCOPE % str(GPTQ))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("LMDEPLOY_USE_MODELSCOPE", "True")
    monkeypatch.delenv("HF_HUB_OFFLINE")
    assert fetch("lab/tiny", "v2", str(calls)) == GPTQ
    ((*call, pid),) = {tuple(line.split()) for line in calls.read_text().splitlines()}
    assert call == ["lab/tiny", "v2", "False"] and not psutil.pid_exists(int(pid))
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1")
    for revision, error in (("down", "ConnectionError"), ("hangs", "TimeoutError")):
        notices = []
        assert fetch("lab/tiny", revision, str(calls), notify=notices.append) == GPTQ
        assert len(notices) == 1 and error in notices[0]
    (tmp_path / "modelscope.py").write_text("import not_installed")
    with pytest.raises(ModelError, match=r"modelscope cannot be imported \(No module named 'not_installed'"):
        fetch("lab/tiny", None, None)
    monkeypatch.setenv("LMDEPLOY_USE_MODELSCOPE", "maybe")
    with pytest.raises(ConfigError, match="true or false"):
        fetch("lab/tiny", None, None)


@pytest.mark.parametrize("refused", ["nothing", "/api/"], ids=["hub", "no listing"])
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "unheard_of"}, "neither nbinfer nor the installed transformers knows"),
        ({"quantization_config": {"quant_method": "exl2"}}, "quant_method='exl2'"),
        ({"is_encoder_decoder": True}, "only decoder models"),
        ({"hidden_size": "wide"}, "is not valid"),
    ],
)
@pytest.mark.slow
def test_a_model_that_cannot_run_says_why_before_its_weights_are_downloaded(hub, refused, changes, cause):
    hub.faults[refused] = 404
    hub.push("lab/tiny", FILES | {"config.json": json.dumps(json.loads(FILES["config.json"]) | changes).encode()})
    with pytest.raises(ModelError, match=cause):
        fetched(vet=partial(require_runnable, EngineConfig(device="cpu")))
    assert "model.safetensors" not in hub.downloaded


def test_so_does_a_pipeline_whose_weights_do_not_fit_their_config(hub):
    config = json.loads(FILES["config.json"]) | {"intermediate_size": 384}
    hub.push("lab/tiny", FILES | {"config.json": json.dumps(config).encode()})
    with pytest.raises(ModelError, match=r"but config\.json implies"):
        Pipeline("lab/tiny", device="cpu")
    assert "model.safetensors" not in hub.downloaded
