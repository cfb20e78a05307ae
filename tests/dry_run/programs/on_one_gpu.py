"""Checks of what one process sees in a dry run. Each runs in a fork, and the outcomes are JSON.

Those named `as_on_gpu_*` assert only what holds on a real GPU too, and are also run on one.
"""

import copy
import io
import json
import os
import pickle
import resource
import sys
import traceback

import numpy
import pytest
import torch
from torch import nn

LARGE = (4096, 4096)
GPU = torch.device("cuda", 0)
HOST = torch.device("cpu")


def is_made_up(tensor):
    return sys.modules["_commsan.simulation.tensors.marks"].is_made_up(tensor)


def reads():
    seen = []
    sys.modules["_commsan.simulation.tensors.reads"].listeners.append(lambda: seen.append(1))
    return seen


def as_on_gpu_each_way_to_name_a_gpu():
    for device in ("cuda", "cuda:0", 0, GPU, torch.device(0), torch.cuda.current_device()):
        assert torch.ones(2, device=device).device == GPU
        assert torch.ones(2).to(device).device == GPU
        assert torch.ones(2).to(device=device, dtype=torch.half).is_cuda
        assert torch.zeros_like(torch.ones(2), device=device).get_device() == 0
        assert nn.Linear(2, 2).to(device).weight.device == GPU
        assert torch.as_tensor([1], device=device).type() == "torch.cuda.LongTensor"
    assert isinstance(GPU, torch.device) and pickle.loads(pickle.dumps(GPU)) == GPU


def as_on_gpu_results_are_where_their_inputs_are():
    host, gpu = torch.ones(3), torch.ones(3).cuda()
    on_host = (host * 2, host.half(), host[1:], host.new_zeros(2), gpu.cpu(), torch.cat([host] * 2))
    assert {each.device for each in (*on_host, torch.from_numpy(numpy.ones(2)))} == {HOST}
    on_gpu = (gpu * host[0], gpu.new_zeros(2), host.to(gpu), host.type_as(gpu), copy.deepcopy(gpu))
    assert {each.device for each in on_gpu} == {GPU}
    assert nn.Linear(2, 2).weight.is_cpu and host.device == HOST


def as_on_gpu_a_move_copies_and_staying_does_not():
    host = torch.ones(3)
    gpu = host.cuda().add_(1)
    gpu.cpu().add_(1)
    assert (host.tolist(), gpu.tolist()) == ([1] * 3, [2] * 3)
    assert gpu.cuda() is gpu and gpu.to("cuda") is gpu and host.cpu() is host
    array = numpy.ones(2)
    torch.as_tensor(array, device="cuda").zero_()
    assert array.tolist() == [1, 1]


def as_on_gpu_default_devices():
    with torch.device("cuda"):
        assert nn.Linear(2, 2).weight.is_cuda and torch.ones(1, device="cpu").is_cpu
        with torch.device("meta"):
            layer = nn.Linear(2, 2)
    assert layer.weight.is_meta and layer.to_empty(device="cuda").weight.is_cuda
    torch.set_default_device("cuda")
    assert torch.arange(2).is_cuda and torch.get_default_device() == GPU


def as_on_gpu_old_tensor_types():
    tensor = torch.cuda.FloatTensor([1, 2])
    assert tensor.is_cuda and isinstance(tensor, torch.cuda.FloatTensor)
    assert not isinstance(torch.ones(1), torch.cuda.FloatTensor)
    assert torch.ones(1).type(torch.cuda.HalfTensor).type() == "torch.cuda.HalfTensor"


def as_on_gpu_a_gpu_has_its_own_random_numbers():
    torch.manual_seed(1)
    expected = torch.rand(2).tolist()
    torch.manual_seed(1)
    torch.cuda.manual_seed(2)
    state, first = torch.cuda.get_rng_state(), torch.rand(2, device="cuda").tolist()
    torch.cuda.set_rng_state(state)
    assert torch.rand(2, device="cuda").tolist() == first
    assert torch.rand(2).tolist() == expected
    assert isinstance(torch.Generator("cuda"), torch.Generator)


def as_on_gpu_autocast_gives_cudas_dtypes():
    x = torch.ones(4, 4, device="cuda")
    with torch.autocast("cuda"):
        y = x @ x
        wide = (y.softmax(-1), nn.functional.layer_norm(y, (4,)), y.sum(), y.exp(), y**2)
        assert torch.is_autocast_enabled() and (y.dtype, y.relu().dtype) == (torch.half,) * 2
    assert {each.dtype for each in wide} == {torch.float32}


def as_on_gpu_a_checkpoint_loads_onto_a_gpu():
    file = io.BytesIO()
    torch.save(torch.arange(3).cuda(), file)
    for place in (None, "cuda:0", GPU, {"cpu": "cuda:0"}):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=place)
        assert loaded.is_cuda and loaded.tolist() == [0, 1, 2]


def as_on_gpu_streams_and_events():
    side, event = torch.cuda.Stream(), torch.cuda.Event()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side
        event.record()
    event.synchronize()
    assert event.query() and torch.cuda.current_stream() == torch.cuda.default_stream()


def as_on_gpu_integers_are_counted():
    ids = torch.tensor([0, 1, 1, 3, 9], device="cuda")
    assert torch.histc(ids, bins=4, min=0, max=4).tolist() == [1, 2, 0, 1]


def as_on_gpu_a_gpu_that_no_node_has():
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.cuda.set_device(64)


def as_on_gpu_a_wrong_shape_raises_however_large():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch.ones(LARGE, device="cuda") @ torch.ones(5, 4096, device="cuda")


def as_on_gpu_a_large_data_set_gives_real_batches():
    tokens = torch.from_numpy(numpy.arange(3_000_000))
    assert tokens[torch.tensor([7, 9])].cuda().tolist() == [7, 9]
    assert torch.stack([tokens[5:7], tokens[9:11]]).cuda().sum().item() == 30


def as_on_gpu_sync_batch_norm_of_two_parts_is_batch_norm_of_the_whole():
    x, gradient = torch.randn(2, 5, 3, 4, device="cuda")
    layer, parts = nn.BatchNorm1d(3).cuda(), x.split([2, 3])
    weight, bias = layer.weight.data.uniform_(), layer.bias.data.uniform_()
    running = layer.running_mean.clone(), layer.running_var.clone()
    output = layer(leaf := x.clone().requires_grad_())
    output.backward(gradient)

    counts = torch.tensor([8.0, 12.0], device="cuda")
    each = map(torch.stack, zip(*(torch.batch_norm_stats(p, 1e-5) for p in parts), strict=True))
    stats = torch.batch_norm_gather_stats_with_counts(x, *each, *running, 0.1, 1e-5, counts)
    sums = torch.batch_norm_backward_reduce(gradient, x, *stats, weight, True, True, True)
    found = (
        torch.batch_norm_elemt(x, weight, bias, *stats, 1e-5),
        torch.batch_norm_backward_elemt(gradient, x, *stats, weight, *sums[:2], counts.int()),
        *sums[2:],
        *running,
    )
    expected = (output, leaf.grad, layer.weight.grad, layer.bias.grad, *[*layer.buffers()][:2])
    for one, other in zip(found, expected, strict=True):
        assert torch.allclose(one, other, atol=1e-4)


def a_checkpoint_leaves_out_what_is_large_and_made_up():
    large = torch.randn(LARGE, device="cuda")
    state = {"large": large, "view": large[1:], "mean": large.mean(), "ids": torch.arange(300_000)}
    torch.save(state, "state.pt")
    pickled = pickle.dumps(state)
    assert os.path.getsize("state.pt") < 3 << 20 and len(pickled) < 7 << 20
    for loaded in (torch.load("state.pt"), torch.load("state.pt", mmap=True)):
        assert [is_made_up(each) for each in loaded.values()] == [True, True, True, False]
        assert loaded["view"].data_ptr() == loaded["large"][1].data_ptr()
        assert loaded["ids"][-1].item() == 299_999
    assert pickle.loads(pickled)["view"].shape == (4095, 4096)


def large_weights_are_not_read_from_a_checkpoint():
    arrays = (numpy.ones(1 << 19), numpy.ones(1 << 19, int), numpy.ones(1 << 13))
    torch.save([torch.from_numpy(each) for each in arrays], "real.pt")
    assert [is_made_up(each) for each in torch.load("real.pt")] == [True, False, False]


def a_made_up_gradient_never_overflows():
    weight, scaler = nn.Parameter(torch.ones(2, device="cuda")), torch.amp.GradScaler()
    optimizer = torch.optim.Adam([weight])
    scaler.scale((weight.half() * torch.randn(LARGE, device="cuda").mean()).sum()).backward()
    scaler.step(optimizer)
    assert optimizer.state[weight]["step"] == 1


def flash_attention_gives_its_shapes():
    import flash_attn.bert_padding
    from flash_attn import flash_attn_func
    from flash_attn.flash_attn_interface import flash_attn_varlen_qkvpacked_func

    q = torch.randn(2, 8192, 32, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    flash_attn_func(q, q[:, :, :8], q[:, :, :8], causal=True).sum().backward()
    assert q.grad.shape == q.shape
    long = torch.empty(1 << 20, 8, 64, device="cuda", dtype=torch.bfloat16)
    assert flash_attn.flash_attn_varlen_func(long, long, long).shape == long.shape
    mask = torch.tensor([[1, 1, 0], [1, 0, 0]], device="cuda")
    packed = torch.ones(2, 3, 3, 4, 8, device="cuda")
    qkv, indices, starts, longest, _ = flash_attn.bert_padding.unpad_input(packed, mask)
    output = flash_attn_varlen_qkvpacked_func(qkv, starts, longest)
    assert starts.tolist() == [0, 2, 3] and is_made_up(output)
    assert flash_attn.bert_padding.pad_input(output, indices, 2, 3).shape == (2, 3, 4, 8)
    with pytest.raises(ModuleNotFoundError):
        import flash_attn.models


def flash_attentions_norm_and_rotation_give_their_shapes_and_gradients():
    import flash_attn.layers.rotary
    from flash_attn.ops.triton.layer_norm import layer_norm_fn

    x = torch.ones(2, 3, 4, 8, device=GPU, dtype=torch.bfloat16)
    weight = torch.ones(8, device=GPU, requires_grad=True)
    output, residual = layer_norm_fn(x, weight, None, prenorm=True, residual_in_fp32=True)
    assert (output.dtype, residual.dtype) == (torch.bfloat16, torch.float32)
    rotated = flash_attn.layers.rotary.apply_rotary_emb(output, x[0, :, 0], x[0, :, 0])
    rotated.sum().backward()
    assert rotated.shape == x.shape and is_made_up(rotated) and weight.grad.shape == (8,)


def a_large_model_trains_in_little_memory():
    optimizer = torch.optim.AdamW(nn.Linear(1, 1).parameters())  # it imports much
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    layers = [nn.TransformerEncoderLayer(4096, 32, 16384, batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(128_000, 4096), *layers, nn.Linear(4096, 128_000)).cuda()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
    ids = torch.randint(128_000, (2, 4096)).cuda()
    with torch.autocast("cuda"):
        loss = nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    assert {int(state["step"]) for state in optimizer.state.values()} == {1}
    assert all(each.grad.shape == each.shape for each in model.parameters())
    # The weights alone would take 7 GB.
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 1 << 20


def a_tensor_may_be_larger_than_the_machine():
    assert torch.zeros(1 << 38, device="cuda").mul(1)[:2].shape == (2,)


def a_large_result_of_small_inputs_is_skipped():
    positions = torch.arange(8192, device="cuda")
    assert is_made_up(positions[:, None] >= positions) and not is_made_up(positions * positions)


def made_up_values_are_followed_and_their_reads_announced():
    seen, small = reads(), torch.ones(3, device="cuda")
    loss = torch.randn(LARGE, device="cuda").mean()
    assert (small * 2).sum().item() == 6 and not seen
    for read in (loss.item, (loss + small).tolist, (loss * 2).cpu().numpy, (loss > 3).__bool__):
        read()
        assert seen
        seen.clear()
    assert is_made_up(small.add_(loss)) and not is_made_up(small.zero_())


def made_up_values_pass_the_usual_checks():
    x = torch.randn(LARGE, device="cuda")
    assert torch.isfinite(x).all() and not torch.isnan(x).any() and not x[:64].isinf().any()
    assert torch.isfinite((x.sum() - x.sum()) / (x.mean() - x.mean()))
    assert torch.allclose(x, x) and torch.equal(x, x)
    nn.init.trunc_normal_(x)  # it loops until no value is out of bounds


def made_up_indices_use_every_expert():
    scores = torch.randn(LARGE, device="cuda")[:, :8]
    assert torch.bincount(scores.topk(2).indices.flatten()).tolist() == [1024] * 8
    assert sorted(scores.flatten().argsort().tolist()) == list(range(scores.numel()))
    assert scores[torch.arange(4096, device="cuda") % 4 == 0].shape == (1024, 8)


def triton_kernels_do_nothing():
    import triton
    import triton.language as tl

    @triton.autotune(configs=[triton.Config({"BLOCK": 1})], key=[])
    @triton.jit
    def kernel(output, BLOCK: tl.constexpr):
        tl.store(output, 1)

    output = torch.empty(4, device="cuda")
    kernel[(triton.cdiv(5, 2),)](output)
    assert is_made_up(output) and output.tolist() == [0] * 4


def a_custom_operator_for_cuda_runs_and_its_compiled_kernel_does_not():
    kernel = torch.cuda._compile_kernel("__global__ void fill(float* x) {}", "fill")
    kernel.set_shared_memory_config(1024)

    @torch.library.custom_op("checks::fill", mutates_args=(), device_types="cuda")
    def fill(x: torch.Tensor) -> torch.Tensor:
        kernel((1, 1, 1), (32, 1, 1), (output := x.new_empty(5),))
        return output

    output = fill(torch.ones(2, device=GPU))
    assert output.shape == (5,) and is_made_up(output)


def as_on_gpu_libraries_find_the_raw_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice()) == stream.cuda_stream
    assert not hasattr(torch._C, "_cuda_no_such_function")


def a_name_that_a_failed_import_left_out_is_told_from_a_misspelt_one():
    origin_of = sys.modules["_commsan.simulation.witness.origins"].origin_of
    scope = {"__name__": "model"}
    with pytest.raises(ImportError):
        exec("from fused_kernels import fused_norm", scope)
    for line, origin in (("fused_norm()", "unbound"), ("fused_nrom()", "")):
        with pytest.raises(NameError) as raised:
            exec(line, scope)
        assert origin_of(raised.value) == origin


def torch_finds_a_subclass_of_the_jobs_on_the_cpu():
    class Quantized(nn.Parameter):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return super().__torch_function__(func, types, args, kwargs or {})

    weight = Quantized(torch.ones(2, device=GPU))
    assert weight.device == GPU and not weight.is_cpu
    assert eval(compile("weight.device", torch.nn.__file__, "eval")) == HOST


def as_on_gpu_a_generator_is_where_it_was_made():
    generator = torch.Generator(device=GPU).manual_seed(1)
    assert generator.device == GPU and torch.Generator().device == HOST
    first = torch.randn(2, generator=generator, device=GPU)
    assert torch.equal(first, torch.randn(2, generator=generator.manual_seed(1), device=GPU))
    assert isinstance(copy.deepcopy(generator), torch.Generator)


def a_tensor_beyond_memory_changes_its_dtype():
    logits = torch.empty(1 << 20, 1 << 19, device=GPU, dtype=torch.bfloat16).float()
    assert (logits.shape, logits.dtype) == ((1 << 20, 1 << 19), torch.float32)
    assert is_made_up(logits)


def a_failed_import_shows_only_the_jobs_frames():
    with pytest.raises(ModuleNotFoundError) as raised:
        import no_such_package  # noqa: F401
    assert len(raised.traceback) == 1 or sys.version_info < (3, 11)


def a_loader_starts_no_workers():
    loader = torch.utils.data.DataLoader(
        range(4), 2, num_workers=8, pin_memory=True, collate_fn=lambda _: os.getpid()
    )
    assert list(loader) == [os.getpid()] * 2


def as_on_gpu_attention_is_an_operator_for_gpus():
    class Names(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            names.append(operator.name())
            return operator(*args, **(kwargs or {}))

    names, query = [], torch.randn(1, 2, 8, 16, device=GPU, dtype=torch.half, requires_grad=True)
    with Names():
        nn.functional.scaled_dot_product_attention(query, query, query).sum().backward()
    assert sum("_scaled_dot_product" in name for name in names) == 2
    assert not any("for_cpu" in name for name in names)


def as_on_gpu_small_attention_has_the_right_gradient():
    query = torch.randn(1, 2, 8, 16, device=GPU, requires_grad=True)
    mask = torch.ones(8, 8, dtype=torch.bool, device=GPU).tril()
    by_hand = (query @ query.mT / 2).masked_fill(~mask, -torch.inf).softmax(-1) @ query
    (expected,) = torch.autograd.grad(by_hand.square().sum(), query)
    for causal in ({"is_causal": True}, {"attn_mask": mask}):
        found = nn.functional.scaled_dot_product_attention(query, query, query, scale=0.5, **causal)
        assert torch.allclose(
            *torch.autograd.grad(found.square().sum(), query), expected, atol=1e-3
        )


def no_activation_touches_a_large_gradient():
    x = torch.empty(1 << 28, device=GPU, requires_grad=True)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for name in ("relu", "gelu", "silu", "mish", "elu", "softplus", "hardswish", "logsigmoid"):
        getattr(nn.functional, name)(x).sum().backward()
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < x.nbytes >> 12


def as_on_gpu_a_checkpoint_is_mapped_by_a_function():
    torch.save(torch.ones(2, device=GPU), file := io.BytesIO())
    file.seek(0)
    loaded = torch.load(file, map_location=lambda storage, _: storage.cuda(0))
    assert (loaded.device, loaded.tolist()) == (GPU, [1, 1])


def as_on_gpu_a_large_tensor_does_not_fit_into_a_small_one():
    large = torch.randn(LARGE, device=GPU)
    for write in (torch.Tensor.copy_, torch.Tensor.add_):
        write(large, large[0])
        for shape in (3, LARGE[1]):
            with pytest.raises(RuntimeError, match="match"):
                write(torch.zeros(shape, device=GPU), large)


def a_failed_import_shows_no_frame_of_ours():
    with pytest.raises(ModuleNotFoundError) as caught:
        import a_package_of_the_cluster  # noqa: F401
    assert len(caught.traceback) == 1 or sys.version_info < (3, 11)


def outcome_of(check):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            check()
        except BaseException:
            os.write(writer, traceback.format_exc()[-4000:].encode())
        os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        return pipe.read() or (f"status {status}" if (status := os.waitpid(child, 0)[1]) else "")


if __name__ == "__main__":
    outcomes = {name: outcome_of(globals()[name]) for name in sys.argv[1:]}
    print(json.dumps(outcomes))
