"""The modules of inference servers that have an adapter: its name, and the traffic that it sees."""

_VLLM = "vllm.distributed.device_communicators"
_SGLANG = "sglang.srt.distributed.device_communicators"

SERVING_ADAPTERS = {
    "vllm.distributed.parallel_state": ("serving_groups.follow_coordinators", ""),
    "vllm.v1.executor.multiproc_executor": ("serving_workers.follow_vllm_loop", ""),
    f"{_VLLM}.pynccl_wrapper": ("vllm.follow_pynccl", "vLLM's PyNCCL"),
    f"{_VLLM}.custom_all_reduce": ("vllm.follow_custom_all_reduce", "vLLM's custom all-reduce"),
    f"{_VLLM}.quick_all_reduce": ("vllm.follow_quick_reduce", "vLLM's quick reduce"),
    f"{_VLLM}.symm_mem": ("vllm.follow_symmetric_memory", "vLLM's symmetric memory"),
    f"{_VLLM}.flashinfer_all_reduce": ("vllm.follow_flashinfer", "FlashInfer's all-reduce"),
    f"{_VLLM}.aiter_custom_all_reduce": ("vllm.follow_aiter", "AITER's all-reduce"),
    f"{_VLLM}.cpu_communicator": ("vllm.follow_cpu", "vLLM's shared memory"),
    f"{_VLLM}.all2all": ("vllm.follow_experts", "vLLM's all-to-all for experts"),
    "sglang.srt.distributed.parallel_state": ("sglang.follow_coordinators", ""),
    f"{_SGLANG}.pynccl_wrapper": ("sglang.follow_pynccl", "SGLang's PyNCCL"),
    f"{_SGLANG}.custom_all_reduce": ("sglang.follow_custom", "SGLang's custom all-reduce"),
    f"{_SGLANG}.custom_all_reduce_v2": ("sglang.follow_custom_v2", "SGLang's custom all-reduce"),
    f"{_SGLANG}.quick_all_reduce": ("vllm.follow_quick_reduce", "SGLang's quick reduce"),
    f"{_SGLANG}.torch_symm_mem": ("sglang.follow_symmetric_memory", "SGLang's symmetric memory"),
    f"{_SGLANG}.pymscclpp": ("sglang.follow_mscclpp", "MSCCL++"),
    f"{_SGLANG}.pcie_ipc_ar": ("sglang.follow_pcie", "FlashInfer's all-reduce"),
    f"{_SGLANG}.multicast_all_gather": ("sglang.follow_multicast", ""),
    f"{_SGLANG}.triton_symm_mem_ag": ("sglang.follow_multimem", ""),
    f"{_SGLANG}.vocab_gather": ("sglang.follow_vocabulary", ""),
    "flashinfer.comm": ("serving_calls.follow_flashinfer", ""),
    "aiter.dist.device_communicators.custom_all_reduce": ("serving_calls.follow_aiter", ""),
}
