"""The CPU kernels that vLLM's wheel lacks, as it is built for CUDA, in plain torch."""

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm import _custom_ops as ops
from vllm.v1.worker.cpu_worker import CPUWorker


def map_slots(starts, positions, table, mapping, size):
    for request in range(len(starts) - 1):
        rows = slice(int(starts[request]), int(starts[request + 1]))
        blocks = table[request, positions[rows] // size].long()
        mapping[rows] = blocks * size + positions[rows] % size


def store(key, value, keys, values, mapping, *_, **__):
    size, mapping = keys.shape[2], mapping[: len(key)]
    keys[mapping // size, :, mapping % size] = key[: len(mapping)]
    values[mapping // size, :, mapping % size] = value[: len(mapping)]


def attend(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    size = key_cache.shape[2]
    for request, length in enumerate(seq_lens.tolist()):
        rows, at = slice(*query_start_loc[request : request + 2].tolist()), torch.arange(length)
        cached = block_table[request, at // size].long(), slice(None), at % size
        q, k, v = (t.transpose(0, 1) for t in (query[rows], key_cache[cached], value_cache[cached]))
        mask = at <= at[length - q.shape[1] :, None]
        attended = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        output[rows] = attended.transpose(0, 1)


torch.ops._C.silu_and_mul = None  # looked up, but not called while custom_ops is "none"
torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.compute_slot_mapping_kernel_impl = map_slots
ops.cpu_attn_get_scheduler_metadata = lambda **_: None
ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = store, attend


class Worker(CPUWorker):
    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        # In eager mode, the CPU's runner skips the run that makes a pipeline stage's buffers.
        self.model_runner.warming_up_model = self.model_runner.profile_run
