"""python -m nbinfer.text.export FOLDER TRUST PARENT: prints the tokenizer that transformers loads, as JSON."""

from __future__ import annotations

import os
import sys

from nbinfer.system.processes import make_disposable


def main(folder: str, trust_remote_code: str, parent: str) -> None:
    make_disposable(int(parent))
    with os.fdopen(os.dup(1), "w", encoding="utf-8") as result:
        os.dup2(2, 1)  # a model's code may print
        from transformers import AutoTokenizer

        try:
            loaded = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=trust_remote_code == "1", local_files_only=True
            )
        except Exception as error:  # the model's own code can raise anything
            sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))
        if not hasattr(loaded, "backend_tokenizer"):
            sys.exit("it is written in Python, and has no form in the `tokenizers` library")
        result.write(loaded.backend_tokenizer.to_str())


if __name__ == "__main__":
    main(*sys.argv[1:])
