"""torchtitan's own entry point, with what titan_llama.py changes so that it runs on Gloo."""

import titan_llama

titan_llama.train.main(titan_llama.Trainer)
