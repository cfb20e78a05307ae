"""FlashAttention, installed or not, is torch's attention with its shapes but not its values."""

from __future__ import annotations

import functools
import re
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...recorder.training.patching import when_imported
from ..errors import NotSimulated
from .cpu_operators import made_up_attention
from .replacing import Function, converting, replace, wrap
from .triton import skip_launch

_RARE = ("x1", "weight1", "out", "out_dtype", "residual_out")  # arguments of layer_norm_fn


def install() -> None:
    when_imported("flash_attn.flash_attn_interface", functools.partial(replace, table=_ATTENTION))
    when_imported("transformers.modeling_utils", _choose_sdpa)
    when_imported("kernels", lambda module: wrap(module, "get_kernel", _from_hub))


def stand_in(name: str) -> Any:
    """Return a module of the package, if it is one of those that are stood in for."""
    return _MODULES.get(name)


def _attend(q: Tensor, k: Tensor, v: Tensor, *_: Any, **kwargs: Any) -> Any:
    """Sequences of several lengths come without a batch, and are taken for one."""
    q, k, v = (each.transpose(-3, -2) for each in (q, k, v))
    if q.dim() == 3:  # without a batch, torch would allocate a score for each pair of tokens
        output = made_up_attention(q[None], k[None], v[None], is_grouped=True)[0]
    else:
        output = made_up_attention(q, k, v, is_grouped=True)
    result = output.transpose(-3, -2).contiguous()
    return (result, output.float().sum(-1), None) if kwargs.get("return_attn_probs") else result


def _packed_kv(q: Tensor, kv: Tensor, *_: Any, **kwargs: Any) -> Any:
    return _attend(q, *kv.unbind(-3), **kwargs)


def _packed_qkv(qkv: Tensor, *_: Any, **kwargs: Any) -> Any:
    return _attend(*qkv.unbind(-3), **kwargs)


def _unpad(hidden_states: Tensor, attention_mask: Tensor) -> tuple[Any, ...]:
    lengths = attention_mask.sum(-1, dtype=torch.int32)
    indices = attention_mask.flatten().nonzero().flatten()
    starts = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return hidden_states.flatten(0, 1)[indices], indices, starts, int(lengths.max()), lengths


def _pad(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_copy(0, indices, hidden_states).unflatten(0, (batch, seqlen))


def _rotate(x: Tensor, *_: Any, **__: Any) -> Tensor:
    rotated = x.clone()
    skip_launch(rotated)
    return rotated


def _normalize(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    *others: Any,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    **kwargs: Any,
) -> Any:
    if others or kwargs.get("return_dropout_mask") or any(kwargs.get(n) is not None for n in _RARE):
        raise NotSimulated("this form of FlashAttention's layer_norm_fn")
    total = x if residual is None else (x + residual).to(residual.dtype)
    output = (total * weight if bias is None else total * weight + bias).to(x.dtype)
    skip_launch(output)
    is_widened = residual_in_fp32 and residual is None
    return (output, total.float() if is_widened else total) if prenorm else output


def _from_hub(original: Function) -> Function:
    """The hub's kernels are downloaded for the GPU that is found."""

    def get_kernel(repo_id: str, *args: Any, **kwargs: Any) -> Any:
        if re.search("flash.?att", repo_id):
            return _MODULES["flash_attn"]
        try:
            return original(repo_id, *args, **kwargs)
        except OSError as error:
            raise NotSimulated(f"the kernel {repo_id} from the hub") from error

    return get_kernel


def _choose_sdpa(module: ModuleType) -> None:
    """If transformers saw the package, its models would import more of it than there is here."""

    def chosen(name: Any) -> Any:
        return "sdpa" if isinstance(name, str) and "flash" in name else name

    check = "_check_and_adjust_attn_implementation"
    wrap(module.PreTrainedModel, check, converting({"attn_implementation": chosen}))


_ATTENTION: dict[str, Function] = {
    f"flash_attn{lengths}{packing}_func": function
    for lengths in ("", "_varlen")
    for packing, function in (("", _attend), ("_kvpacked", _packed_kv), ("_qkvpacked", _packed_qkv))
}
_PARTS = {
    "flash_attn_interface": SimpleNamespace(**_ATTENTION),
    "bert_padding": SimpleNamespace(
        pad_input=_pad, unpad_input=_unpad, index_first_axis=lambda input, indices: input[indices]
    ),
    "layers.rotary": SimpleNamespace(apply_rotary_emb=_rotate, apply_rotary_emb_func=_rotate),
    "ops.triton.layer_norm": SimpleNamespace(layer_norm_fn=_normalize, rms_norm_fn=_normalize),
}
_MODULES = {
    "flash_attn": SimpleNamespace(__name__="flash_attn", __version__="2.8.3", **_ATTENTION),
    **{f"flash_attn.{name}": SimpleNamespace() for name in ("layers", "ops", "ops.triton")},
    **{f"flash_attn.{name}": part for name, part in _PARTS.items()},
}
for _name, _module in _MODULES.items():
    _parent, _, _child = _name.rpartition(".")
    if _parent:
        setattr(_MODULES[_parent], _child, _module)
