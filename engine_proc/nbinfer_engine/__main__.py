"""python -m nbinfer_engine: started by a supervisor, as its engine or as a standby that has only imported."""

from __future__ import annotations

import gc
import os
import sys
import traceback
from pathlib import Path

import msgspec
import zmq

from nbinfer.crash.flight_recorder import FatalError, FlightRecorder
from nbinfer.crash.stacks import record_on_signals
from nbinfer.protocol.messages import EngineArguments, ToEngine
from nbinfer.protocol.transport import Channel
from nbinfer.system.processes import make_disposable
from nbinfer.system.scrub import without_secrets
from nbinfer_engine.diagnostics.failures import fatal_kind
from nbinfer_engine.diagnostics.injector import Injector


def main() -> None:
    arguments = msgspec.json.decode(sys.argv[1], type=EngineArguments)
    make_disposable(arguments.supervisor_pid)
    record_on_signals(arguments.python_stack, arguments.native_stack)
    # torch's threads spin by default, which makes loading several times slower when the cores are shared.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    flight_recorder = FlightRecorder(arguments.flight_recorder)
    try:
        channel = Channel(zmq.Context(), Path(arguments.socket), ToEngine, bind=True)
        injector = Injector(flight_recorder, arguments.armed.faults, arguments.armed.tickets, arguments.armed.rank)
        injector.reach("import")
        # Importing torch makes much that lives for ever, which the collector would walk through again and again.
        gc.disable()
        from nbinfer_engine.loop import serve

        gc.freeze()
        gc.enable()
        serve(channel, flight_recorder, injector)
    except BaseException as error:
        trace = without_secrets(traceback.format_exc())
        flight_recorder.fatal_error.set(
            FatalError(fatal_kind(error) or "exception", f"{type(error).__name__}: {error}"[:2000], trace[-20000:])
        )
        # Tearing down in order can hang on a poisoned CUDA context.
        os._exit(1)


if __name__ == "__main__":
    main()
