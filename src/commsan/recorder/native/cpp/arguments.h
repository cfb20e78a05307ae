// Reads a c10d operator's boxed arguments: a key for its signature, and its tensors.
#pragma once

#include <ATen/core/ivalue.h>

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "buffer.h"

// From libtorch_python, whose header would double the time that this takes to build.
PyObject* THPVariable_Wrap(const at::TensorBase& tensor);

namespace commsan {

using Values = c10::ArrayRef<c10::IValue>;
using Tensors = c10::SmallVector<const at::Tensor*, 4>;

inline Bound tensor_type{"Tensor"}, parameter_type{"Parameter"}, buffer_limit{"buffer_limit"};

// Where an operator has each argument, or -1. Its tensors come before the group, outputs first.
struct Positions {
  int group, reduce_op, async_op;
};

inline uint64_t hash_value(uint64_t hash, const c10::IValue& value) {
  if (value.isTensor()) {
    const c10::TensorImpl& tensor = *value.unsafeToTensorImpl();
    hash = mix(mix(hash, tensor.key_set().raw_repr()),
               static_cast<int>(c10::typeMetaToScalarType(tensor.dtype())));
    for (const int64_t size : tensor.sizes()) hash = mix(hash, size);
    if (tensor.layout() == c10::kStrided) {
      for (const int64_t stride : tensor.strides()) hash = mix(hash, stride);
    }
    return mix(hash, tensor.dim());
  }
  if (value.isInt()) return mix(hash, value.toInt());
  if (!value.isList()) return hash;
  for (const c10::IValue& item : value.toListRef()) hash = hash_value(hash, item);
  return mix(hash, value.toListRef().size());
}

inline const void* unboxed(const c10::IValue& custom_class) {
  return custom_class.toObjectRef().getSlot(0).internalToPointer();
}

// Differs wherever two calls' signatures do. Returns nothing for tensors with no plain shape.
inline std::optional<uint64_t> hash_arguments(uint64_t hash, Values values, const Positions& at) {
  try {
    for (const c10::IValue& value : values) hash = hash_value(hash, value);
    if (at.reduce_op >= 0) {
      hash = mix(hash, static_cast<const c10d::ReduceOp*>(unboxed(values[at.reduce_op]))->op_);
    }
    return mix(hash, unboxed(values[at.group]));
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

inline void flatten(const c10::IValue& value, Tensors& tensors) {
  if (value.isTensor()) {
    tensors.push_back(&value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) flatten(item, tensors);
  }
}

inline Tensors flattened(const c10::IValue& value) {
  Tensors tensors;
  flatten(value, tensors);
  return tensors;
}

inline Ref as_python_list(const Tensors& tensors) {
  Ref list = Ref::of(PyList_New(0));
  for (const at::Tensor* each : tensors)
    check(PyList_Append(list, Ref::of(THPVariable_Wrap(*each))));
  return list;
}

// As in async_ops/buffers.py.
inline bool has_memory(const at::Tensor& tensor) {
  const Ref object = Ref::of(THPVariable_Wrap(tensor));
  const bool is_plain =
      Py_IS_TYPE(+object, tensor_type.as_type()) || Py_IS_TYPE(+object, parameter_type.as_type());
  return is_plain && tensor.layout() == c10::kStrided && !tensor.is_nested() &&
         tensor.has_storage();
}

// Returns the list that `before_issue` in async_ops/tracking.py would make.
inline Ref buffers_of(PyObject* known, Values values, const Positions& at) {
  Ref buffers = Ref::of(PyList_New(0));
  if (!KnownCall::has_buffers.is_true(known)) return buffers;
  const Tensors results = KnownCall::has_results.is_true(known) ? flattened(values[0]) : Tensors();
  const auto any_result = [&](const auto& holds) {
    return std::any_of(results.begin(), results.end(), holds);
  };
  const size_t limit = PyLong_AsSize_t(buffer_limit);
  Tensors tensors = results;
  for (const at::Tensor* input : flattened(values[at.group - 1])) {
    if (tensors.size() >= limit) break;
    if (!any_result([&](auto* result) { return result->is_same(*input); }))
      tensors.push_back(input);
  }
  for (size_t index = 0; index < std::min(tensors.size(), limit); index++) {
    const at::Tensor& tensor = *tensors[index];
    if (!has_memory(tensor) || tensor.numel() == 0) continue;
    const bool writes_version =
        KnownCall::backend_writes_versions.is_true(known) && any_result([&](auto* result) {
          return result->has_storage() && result->is_alias_of(tensor);
        });
    Buffer buffer(tensor, index < results.size(), writes_version,
                  KnownCall::is_send.is_true(known));
    check(PyList_Append(buffers, wrap_buffer(std::move(buffer))));
  }
  return buffers;
}

}  // namespace commsan
