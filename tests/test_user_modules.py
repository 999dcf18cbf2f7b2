"""The logits processor that runs is the one that the notebook holds, and a checkpoint's key describes it."""

import importlib
import pickle
import sys

import pytest

from nbinfer import Pipeline
from nbinfer.user_modules import dumps, is_installed
from tests.support import GPTQ, paced

FORCE = "def force(ids, logits):\n    {}\n    logits[token] += 1000\n    return logits\n"
HELPER = "def pick():\n    return TOKEN\n"
# The files of each way to reach a token, in the order in which they are reloaded.
LAYOUTS = {
    "code": {"rules": FORCE.format("token = TOKEN")},
    "a constant": {"rules": "N = TOKEN\n" + FORCE.format("token = N")},
    "a helper's function": {"helper": HELPER, "rules": "from helper import pick\n" + FORCE.format("token = pick()")},
    "modules that import each other": {
        "helper": "import rules\nOFFSET = TOKEN\ndef pick():\n    return rules.ZERO + OFFSET\n",
        "rules": "import helper\nZERO = 0\n" + FORCE.format("token = helper.pick()"),
    },
    "an import as it runs": {"helper": HELPER, "rules": FORCE.format("import helper; token = helper.pick()")},
    "names in strings": {
        "helper": HELPER,
        "rules": "import importlib\n" + FORCE.format("token = getattr(importlib.import_module('helper'), 'pick')()"),
    },
    "its own globals": {"rules": HELPER + FORCE.format("token = globals()['pi' + 'ck']()")},
    "a package": {
        "kit.helper": HELPER,
        "kit.more": "def pick():\n    from . import helper\n    return helper.pick()\ndef other(): pass\n",
        "kit.__init__": "from .more import other\n",
        "rules": "from kit.more import pick\n" + FORCE.format("token = pick()"),
    },
    "a package that finds its plug-ins": {
        "kit.__init__": "import importlib, pkgutil\nN = TOKEN\nfor each in pkgutil.iter_modules(__path__):\n"
        "    importlib.import_module(f'kit.{each.name}')\ndef pick():\n    return N * globals()['mo' + 're'].A\n",
        "kit.more": "A = 1",
        "rules": "import kit\n" + FORCE.format("token = kit.pick()"),
    },
    "a folder": {"kit.helper": HELPER, "rules": "import kit.helper\n" + FORCE.format("token = kit.helper.pick()")},
    "an object": {
        "rules": "import dataclasses, functools, torch\n@dataclasses.dataclass\nclass Force:\n    by: int\n"
        "    @torch.no_grad()\n    def __call__(self, ids, logits):\n        logits[pick(2)] += self.by\n"
        "        return logits\n@functools.cache\ndef pick(n):\n    return pick(n - 1) if n else TOKEN\n"
        "force = Force(1000)\n"
    },
    "beside what cannot be pickled": {
        "helper": "import sqlite3, threading\nDB = sqlite3.connect('')\nUNUSED = [DB]\n"
        "class Guard:\n    lock = threading.RLock()\n" + HELPER,
        "rules": "import helper\n"
        + FORCE.format("with helper.Guard.lock, helper.DB: token = getattr(helper, 'pick')()"),
    },
}
# A helper's source and the processor's body. Copying such a module by value fails, or gives another token.
HARD_TO_COPY = {
    "an enum": (
        "import enum\nclass K(enum.Enum):\n    A = TOKEN\n    def __init__(self, t): self.t = t",
        "token = helper.K.A.t",
    ),
    "a set of objects": (
        "import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass P:\n    t: int\nKNOWN = {P(1)}",
        "token = 11 * (helper.P(1) in helper.KNOWN)",
    ),
    "a struct": ("import msgspec\nclass P(msgspec.Struct):\n    t: int = TOKEN", "token = helper.P().t"),
    "a lazy global": ("T = None\ndef load():\n    global T\n    T = TOKEN", "helper.load(); token = helper.T"),
    "a connection in an object": (
        "import sqlite3\nclass Store:\n    def __init__(self): self.db = sqlite3.connect('')\nSTORE = Store()",
        "token = helper.STORE.db.execute('SELECT TOKEN').fetchone()[0]",
    ),
    "what cannot be unpickled": (
        "class Config:\n    def __init__(self): self.values = {'t': TOKEN}\n"
        "    def __getattr__(self, name): return self.values[name]\nCONFIG = Config()",
        "token = helper.CONFIG.t",
    ),
    "a sentinel": ("UNSET = object()\ndef pick(t=UNSET): return TOKEN * (t is UNSET)", "token = helper.pick()"),
    "its source": (
        "import inspect\ndef pick(): return 'TOKEN' in inspect.getsource(pick)",
        "token = TOKEN * helper.pick()",
    ),
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(layout, token):
        for name, source in layout.items():
            (path := tmp_path / f"{name.replace('.', '/')}.py").parent.mkdir(exist_ok=True)
            path.write_text(source.replace("TOKEN", str(token)))
        importlib.invalidate_caches()

    yield write
    for name in [name for name in sys.modules if name.partition(".")[0] in ("rules", "helper", "kit")]:
        del sys.modules[name]


def reload(layout):
    for name in layout:
        importlib.reload(sys.modules[name.removesuffix(".__init__")])


def chosen(pipe, processor, **keywords):
    return pipe.map(["Hi"], max_new_tokens=1, logits_processors=[processor], **keywords)[0].token_ids


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.slow
def test_an_edit_counts_from_its_reload(pipe, write, tmp_path, layout):
    write(layout, 11)
    rules, path = importlib.import_module("rules"), tmp_path / "run.db"
    assert chosen(pipe, rules.force, checkpoint=path) == [11]
    write(layout, 222)
    assert chosen(pipe, rules.force) == chosen(pipe, rules.force, checkpoint=path) == [11]
    reload(layout)
    assert chosen(pipe, rules.force) == chosen(pipe, rules.force, checkpoint=path) == [222]
    write(layout, 11)
    reload(layout)
    before = pipe.status().tokens_generated
    assert chosen(pipe, rules.force, checkpoint=path) == [11]
    assert pipe.status().tokens_generated == before


@pytest.mark.slow
def test_jobs_side_by_side_keep_their_own_values_through_a_restart(write):
    body = "import helper; token = helper.TOKEN + Rule.offset"
    write({"helper": "", "rules": "class Rule:\n    offset = 0\n" + FORCE.format(body)}, "N")
    rules, helper, jobs = importlib.import_module("rules"), importlib.import_module("helper"), []
    with Pipeline(GPTQ, device="cpu", session_len=128) as pipe:
        for helper.N, rules.Rule.offset in ((10, 1), (220, 2), (10, 1)):  # as autoreload does, in place
            jobs.append(pipe.submit("Hi", max_new_tokens=30, logits_processors=[rules.force, paced()]))
        write({"rules": "raise SystemExit"}, 0)
        pipe.restart()
        assert [job.result().token_ids for job in jobs] == [[11] * 30, [222] * 30, [11] * 30]


def test_a_module_is_loaded_once_for_all_requests(write):
    write({"rules": "TABLE = [1]\ndef table():\n    return TABLE\n"}, 0)
    rules = importlib.import_module("rules")
    (one,), (other,) = (pickle.loads(dumps([rules.table])) for _ in range(2))
    assert one() == [1] and one() is other() and one() is not rules.TABLE and sys.modules["rules"] is rules


@pytest.mark.parametrize(("source", "body"), HARD_TO_COPY.values(), ids=HARD_TO_COPY)
def test_a_module_works_as_if_the_engine_had_imported_it(pipe, write, source, body):
    write({"helper": source, "rules": "import helper\n" + FORCE.format(body)}, 11)
    assert chosen(pipe, importlib.import_module("rules").force) == [11]


@pytest.mark.parametrize(
    "edited",
    ["N = 100\ndef force(ids, logits, by=100, more=0):\n    return logits\n", "def other(): pass", "def force(:"],
    ids=["changed", "removed", "broken"],
)
def test_an_edit_before_the_first_call_does_not_count(pipe, write, edited):
    write({"rules": "N = 5\n" + FORCE.format("token = N + by").replace("logits)", "logits, by=6)")}, 0)
    rules = importlib.import_module("rules")
    write({"rules": edited}, 0)
    assert chosen(pipe, rules.force) == [11]


def test_what_the_notebook_sets_in_a_module_counts(pipe, write, tmp_path):
    source = "import types\nTABLE, config = {}, types.SimpleNamespace(n=0)\ndef pick():\n    return 0\n"
    write({"rules": source + FORCE.format("token = TABLE.get('n', 0) + config.n + pick()")}, 0)
    rules, path = importlib.import_module("rules"), tmp_path / "run.db"
    assert chosen(pipe, rules.force, checkpoint=path) == [0]
    rules.TABLE["n"], rules.config.n, rules.pick = 1, 10, lambda: 100
    assert chosen(pipe, rules.force, checkpoint=path) == [111]


def test_a_function_that_autoreload_adds_and_patches_in_place_counts(pipe, write):
    write({"rules": FORCE.format("token = 11")}, 0)
    rules = importlib.import_module("rules")
    assert chosen(pipe, rules.force) == [11]
    edited = "class Rule:\n    token = 222\n" + FORCE.format("token = Rule.token")
    write({"rules": edited}, 0)
    exec(edited, names := dict(vars(rules)))
    rules.Rule, rules.force.__code__ = names["Rule"], names["force"].__code__
    assert chosen(pipe, rules.force) == [222]


def test_a_package_that_pip_put_beside_the_users_modules_is_a_library(tmp_path, monkeypatch):
    (tmp_path / "borrowed-1.0.dist-info").mkdir()
    (tmp_path / "borrowed-1.0.dist-info" / "RECORD").write_text("borrowed.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("borrowed", "written_here"):
        (tmp_path / f"{name}.py").write_text("")
        monkeypatch.setitem(sys.modules, name, importlib.import_module(name))
    assert (is_installed("borrowed"), is_installed("written_here")) == (True, False)
