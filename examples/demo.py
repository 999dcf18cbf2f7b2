"""Runs SmolLM2 in 4 bits, kills its engine in the middle of an answer, and lets the answer finish."""

import os
import signal
import warnings

from nbinfer import GenerationConfig, NbinferWarning, Pipeline

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain in a few sentences why the sky is blue."
CONFIG = GenerationConfig(do_sample=True, temperature=0.5, random_seed=1, min_new_tokens=60, max_new_tokens=160)


def main() -> None:
    print(f"Loading {MODEL} with 4-bit weights and a 4-bit cache.")
    with Pipeline(MODEL, quantization="int4", quant_policy=4) as pipe:
        print(f"It runs on {pipe.status().kernels}.\n\n> {PROMPT}\n")
        undisturbed = pipe(PROMPT, CONFIG)
        warnings.simplefilter("ignore", NbinferWarning)  # the report is printed below instead
        tokens: list[int] = []
        killed = False
        for chunk in pipe.stream_infer(PROMPT, CONFIG):
            print(chunk.text, end="", flush=True)
            tokens += chunk.token_ids
            if len(tokens) >= 20 and not killed and (engine := pipe.status().engine_pid):
                print(f" [SIGKILL to the engine, process {engine}]", end="", flush=True)
                os.kill(engine, signal.SIGKILL)
                killed = True
        (report,) = pipe.crashes
        print(f"\n\n{report.summary} {report.action}")
        same = tokens == undisturbed.token_ids
        print(f"The {len(tokens)} tokens are {'the same as' if same else 'NOT the same as'} in an undisturbed run.")
        raise SystemExit(not same)


if __name__ == "__main__":
    main()
