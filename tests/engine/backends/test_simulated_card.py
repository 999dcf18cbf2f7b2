"""The engine's GPU path on a simulated card: where tensors are, when the host waits, and graphs."""

import pytest
import torch

from nbinfer import ConfigError
from nbinfer.client.adapters import find_adapter
from nbinfer.crash.environment import new_report
from nbinfer.crash.flight_recorder import FlightRecorder
from nbinfer.faults import Fault
from nbinfer.model.adapter import digest
from nbinfer.protocol.messages import Adapter
from nbinfer.supervisor.recovery.blame import Evidence
from nbinfer.supervisor.recovery.policy import Recovery
from nbinfer_engine.backends.native.executor import NativeExecutor
from nbinfer_engine.backends.native.graphs import DecodeGraphs
from nbinfer_engine.diagnostics.failures import fatal_kind
from nbinfer_engine.models.decoder import Decoder
from tests.engine.backends.test_overlap import SETTINGS
from tests.engine.harness import LocalEngine, generation, random_ids, tiny_model
from tests.engine.loading.test_formats import CHECKPOINTS
from tests.engine.loading.test_peft import ENDS, rewrite, tuned
from tests.engine.simulated_card import CARD, SimulatedCard
from tests.engine.vision.test_vision import ONE, answers, seeing
from tests.support import DATA, GPTQ, expected_cases
from tests.vision_models import tiny_qwen

pytest.importorskip("tests.kernels.cuda.targets")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the card itself is tested")

PROMPT = [3, 9, 27]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    tiny_model(folder := tmp_path_factory.mktemp("small"), "llama", num_hidden_layers=1, **sizes)
    return folder


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    tiny_qwen(folder := tmp_path_factory.mktemp("qwen"))
    return folder


@pytest.fixture
def card():
    with SimulatedCard().installed() as card:
        yield card


def on_card(folder=GPTQ, **fields):
    return LocalEngine(folder, **{"device": "cuda", "kernels": "torch", "dtype": "float16"} | fields)


def test_the_simulation_notices_what_a_card_would(card):
    x = torch.ones(3, device=CARD)
    with pytest.raises(AssertionError, match="both the card and the host"):
        x + torch.ones(3)
    with pytest.raises(AssertionError, match="before it has been waited for"):
        x.to("cpu", non_blocking=True).tolist()
    for read in (x.tolist, x.nonzero, x.cpu, lambda: x[[0]], lambda: x[x > 0], lambda: torch.tensor([1], device=CARD)):
        card.waits.clear()
        read()
        assert len(card.waits) == 1


@pytest.mark.parametrize(
    "folder",
    [
        pytest.param(path, id=path.name, marks=[] if path.name == "mixtral-awq" else [pytest.mark.slow])
        for path in CHECKPOINTS
    ],
)
@pytest.mark.slow
def test_each_checkpoint_loads_and_answers(card, folder):
    engine, case = on_card(folder, checked=folder.name == "mixtral-awq"), expected_cases(folder)[1]
    assert engine.score(case["input_ids"]) == pytest.approx(case["logprobs"], abs=0.15)
    assert engine.generate([case["input_ids"]], 4) == [case["greedy"][:4]]
    assert 0.5 < card.allowed_share < 1


def test_a_card_that_torch_was_not_built_for(small, card):
    card.capability = (6, 0)
    engine = LocalEngine(small, device="auto")
    assert engine.engine.ready.config["device"] == "cpu" and "no code for the simulated card" in engine.notices[0]
    with pytest.raises(ConfigError, match="no code for"):
        LocalEngine(small, device="cuda")


@pytest.mark.parametrize("deterministic", [True, False])
def test_a_t4_says_what_the_same_tokens_cost(card, deterministic):
    card.capability = (7, 5)
    engine = on_card(kernels="auto", eager_mode=True, checked=False, deterministic=deterministic)
    assert ["deterministic=False" in notice for notice in engine.notices] == [True] * deterministic


def test_quantizing_on_load(small, card):
    expected = LocalEngine(small, quantization="int4", dtype="float32").score(PROMPT)
    engine = on_card(small, quantization="int4", dtype="float32", checked=False)
    assert engine.score(PROMPT) == pytest.approx(expected, abs=1e-3)


def test_images(qwen, card):
    expected = answers(LocalEngine(qwen, dtype="float32"), seeing(*ONE))[0]
    tokens, logprobs = answers(on_card(qwen, dtype="float32", checked=False), seeing(*ONE))[0]
    assert (tokens, logprobs) == (expected[0], pytest.approx(expected[1], abs=1e-3))


@pytest.mark.parametrize("bits", [pytest.param(0, marks=pytest.mark.slow), 4])
def test_the_host_waits_once_a_step(card, bits):
    engine, folder = on_card(quant_policy=bits, checked=False).engine, DATA / "qwen2-lora-r8-qv"
    tasks = [generation(random_ids(30, row), 4, **SETTINGS[row % len(SETTINGS)]) for row in range(64)]
    is_ahead = []
    tasks[5].adapter = Adapter(str(folder), digest(folder))
    with torch.inference_mode():
        for task in tasks:
            engine.add(task)
        while engine.scheduler:
            card.waits.clear()
            assert len(engine.step().outputs) == 64
            assert card.waits == ["transfers.py: wait"]
            is_ahead.append(all(sequence.pending == 0 for sequence in engine.scheduler.running))
    assert is_ahead == [True] * 4  # each next step was launched before that wait


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of NumPy, on padding rows
class TestGraphs:
    """With the Triton kernels, in the interpreter."""

    @pytest.fixture(autouse=True)
    def _model(self, small):
        self.folder, self.expected = small, LocalEngine(small).generate([PROMPT], 4)

    def answer(self, **fields):
        engine = on_card(self.folder, kernels="auto", max_batch_size=1, checked=False, **fields)
        assert engine.generate([PROMPT], 4) == self.expected
        return engine

    def test_are_replayed_with_one_wait_a_step_after_the_first(self, card):
        engine = self.answer()
        assert (engine.notices, card.replays) == ([], 3)
        card.waits.clear()
        engine.generate([[5]], 3)
        assert card.waits == ["transfers.py: wait"] * 3

    def test_stay_on_around_a_kernels_fault(self, card):
        engine = self.answer()
        engine.engine.injector.arm([Fault("nan", at="silu_mul", after=2)])
        [outputs] = engine.run([generation([5], 4, ignore_eos=True)])
        assert [output.finish_reason for output in outputs] == [None, None, "error"]
        before = card.replays
        assert engine.generate([PROMPT], 4) == self.expected
        assert (engine.notices, before >= 6, card.replays - before) == ([], True, 3)

    def test_that_cannot_be_captured_give_way_to_eager_steps(self, card, monkeypatch):
        embed = Decoder.embed
        monkeypatch.setattr(Decoder, "embed", lambda model, tokens, at: embed(model, tokens.cpu().to(CARD), at))
        phases, enter = [], FlightRecorder.enter
        monkeypatch.setattr(FlightRecorder, "enter", lambda words, phase: phases.append(phase) or enter(words, phase))
        with pytest.raises(RuntimeError, match="not permitted when stream is capturing") as caught:
            self.answer()
        recovery = Recovery()
        verdict = recovery.judge(
            Evidence(new_report(fatal_kind(caught.value), phase=phases[-1]), [], None, "here", None), False
        )
        assert (verdict.quarantined, verdict.give_up) == ([], False)
        [notice] = self.answer(without_graphs=recovery.without_graphs).notices
        assert "without CUDA graphs" in notice

    def test_that_differ_from_the_eager_step_are_given_up(self, card, monkeypatch):
        build = DecodeGraphs.__init__

        def forgetful(graphs, *args):
            build(graphs, *args)
            for graph in graphs._plain.values():
                graph.replay = graph.replay().clone

        monkeypatch.setattr(DecodeGraphs, "__init__", forgetful)
        [notice] = self.answer().notices
        assert "another result than the eager step" in notice


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning:peft")
@pytest.mark.parametrize("layers", [["full_attention"], ["conv", "full_attention"]], ids=["plain", "recurrent"])
def test_graphs_with_adapters_are_captured_between_steps_and_change_no_row(tmp_path, monkeypatch, layers):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    sizes |= {"num_hidden_layers": len(layers), "layer_types": layers, "block_auto_adjust_ff_dim": False}
    kinds = {"dora": {"use_dora": True}, "ends": {"modules_to_save": ENDS}, "nan": {}}
    for name, options in kinds.items():
        model = tiny_model(base := tmp_path / "base", "lfm2", **sizes)
        tuned(model, base, tmp_path / name, target_modules=["in_proj", "v_proj"], **options)
    rewrite(tmp_path / "nan" / "adapter_model.safetensors", lambda old: {name: old[name] * torch.nan for name in old})
    dora, ends, nan = (find_adapter(tmp_path / name, None) for name in kinds)

    def run(engine, *rows):
        tasks = [generation(PROMPT, tokens, logprobs=1, ignore_eos=True) for _, tokens in rows]
        for task, (adapter, _) in zip(tasks, rows, strict=True):
            task.adapter = adapter
        return [[output.logprobs for output in outputs] for outputs in engine.run(tasks)]

    # The batch shrinks at every step, and once the row with its own head has gone, steps overlap.
    rows, fields = [(ends, 2), (None, 3), (dora, 5)], {"kernels": "auto", "max_batch_size": 4, "checked": False}
    with SimulatedCard().installed() as card:
        eager = on_card(base, eager_mode=True, **fields)
        expected = [run(eager, row)[0] for row in rows]
        assert len({str(each[0]) for each in expected}) == 3
        engine, steps, step = on_card(base, **fields), [], NativeExecutor._step
        monkeypatch.setattr(NativeExecutor, "_step", lambda *arguments: steps.append(1) or step(*arguments))
        assert run(engine, *rows) == expected
        assert run(engine, (nan, 2), *rows[::-1]) == [[None], *expected[::-1]]
        assert (len(steps), card.replays, engine.notices) == (2, 8, [])  # only the prompts ran eagerly
