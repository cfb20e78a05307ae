"""Writes what torchtitan's own entry point reads: a TOML file, a tokenizer and some text."""

import json
import random
import string

CONFIG = """
[model]
name = "llama3"
flavor = "{flavor}"
hf_assets_path = "tokenizer"

[training]
dataset = "c4_test"
dataset_path = "corpus"
seq_len = {length}

[metrics]
log_freq = 1

[activation_checkpoint]
mode = "selective"
selective_ac_option = "op"
"""
ENTRY_POINT = ("-m", "torchtitan.train", "--job.config_file", "job.toml")
LINES, WORDS_PER_LINE = 256, 500


def write_files(folder, flavor="debugmodel", length=512):
    """A job that starts in `folder` finds them with ENTRY_POINT."""
    words = [first + second for first in string.ascii_lowercase for second in "aeiou"]
    tokenizer = {
        "version": "1.0",
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {
            "type": "WordLevel",
            "vocab": {word: number for number, word in enumerate(["<s>", "</s>", "?", *words])},
            "unk_token": "?",
        },
    }
    rng = random.Random(0)
    texts = (" ".join(rng.choices(words, k=WORDS_PER_LINE)) for _ in range(LINES))
    files = {
        "job.toml": CONFIG.format(flavor=flavor, length=length),
        "tokenizer/tokenizer.json": json.dumps(tokenizer),
        "tokenizer/tokenizer_config.json": json.dumps({"bos_token": "<s>", "eos_token": "</s>"}),
        "corpus/data.json": "".join(json.dumps({"text": text}) + "\n" for text in texts),
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
