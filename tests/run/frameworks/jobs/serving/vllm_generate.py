"""Generates with a tiny Llama on vLLM's workers, and again after planting a fault in rank 1."""

import argparse
import contextlib
import os
import signal
from pathlib import Path

from vllm import LLM, SamplingParams


def generate(llm):
    sampling = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
    (result,) = llm.generate({"prompt_token_ids": [1, 2, 3]}, sampling, use_tqdm=False)
    print("tokens", list(result.outputs[0].token_ids), flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("parallelism", nargs="+", choices=["tensor", "pipeline"])
    parser.add_argument("--fault", choices=["stop", "crash", "kill", "fail", "sleep", "ipc"])
    parser.add_argument("--place", choices=["layer", "input", "last", "idle"], default="layer")
    parser.add_argument("--refuse", action="store_true", help="a failure that the engine outlives")
    parser.add_argument("--exit-well", action="store_true", help="as a server does after a fault")
    parser.add_argument("--endless", action="store_true")
    parser.add_argument("--compiled", action="store_true")
    options = parser.parse_args()
    llm = LLM(
        str(Path(__file__).parent / "tiny_llama"),
        worker_cls="vllm_faults.Worker",
        load_format="dummy",
        dtype="float32",
        skip_tokenizer_init=True,
        enforce_eager=not options.compiled,
        max_model_len=128,
        max_num_seqs=4,
        max_num_batched_tokens=128,
        kv_cache_memory_bytes=1 << 24,
        compilation_config={"custom_ops": ["none"]},
        **{f"{each}_parallel_size": 2 for each in options.parallelism},
    )
    generate(llm)
    if options.compiled:
        print("traced", llm.collective_rpc("traced_files"), flush=True)
    while options.endless:
        generate(llm)
    if options.refuse:
        with contextlib.suppress(Exception):
            llm.collective_rpc("refuse")
    if options.place == "idle":
        os.kill(llm.collective_rpc("pid")[1], signal.SIGKILL)
    elif options.fault:
        llm.collective_rpc("plant", args=(options.fault, options.place))
    with contextlib.suppress(Exception if options.exit_well else ()):
        generate(llm)


if __name__ == "__main__":
    main()
