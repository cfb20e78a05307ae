// A tensor of a pending operation. Python uses it just as it does async_ops/buffers.py's Buffer.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <string>
#include <string_view>

#include "call_site.h"
#include "state.h"

namespace commsan {

// It keeps neither the tensor nor its memory alive.
class Buffer {
 public:
  Buffer(const at::Tensor& tensor, bool is_result, bool backend_writes_version, bool is_sent)
      : is_result(is_result),
        tensor_(tensor.getIntrusivePtr()),
        storage_(tensor.storage().getWeakStorageImpl()) {
    c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    int64_t extent = impl.numel();
    if (!impl.is_contiguous()) {
      extent = 1;
      for (int64_t d = 0; d < impl.dim(); d++) extent += (impl.size(d) - 1) * impl.stride(d);
    }
    start = address_of(impl);
    bytes = extent * impl.itemsize();
    is_dense = extent == impl.numel();
    is_whole_ = is_dense && bytes == impl.storage().nbytes();
    has_version_ = !backend_writes_version && impl.version_counter().enabled();
    remember_version(impl);
    shape_ = shape_of(impl);
    // Writes through `.data`, NumPy or native code leave the version as it was.
    if (is_sent && is_dense && impl.is_cpu() && is_within(impl.storage())) {
      sample_.assign(start, std::min<size_t>(bytes, 4096));
    }
  }

  bool is_freed() const { return storage_.expired(); }

  void sync_version() {
    if (const auto tensor = tensor_.lock()) remember_version(*tensor);
  }

  // Whether `take_change` would find nothing, and has nothing to remember.
  bool is_untouched() const {
    const auto tensor = tensor_.lock();
    return !tensor || (change_of_memory(*tensor) == nullptr && !has_new_version(*tensor));
  }

  // Returns what was done to the buffer since the last such call, or null.
  const char* take_change() {
    const auto tensor = tensor_.lock();
    if (!tensor) return nullptr;  // even the backend has released it, so it is done with it
    if (const char* change = change_of_memory(*tensor)) return change;
    if (!has_new_version(*tensor)) return nullptr;
    remember_version(*tensor);
    const uint64_t shape = shape_of(*tensor);
    if (std::exchange(shape_, shape) != shape) return nullptr;  // squeeze_() moves no data
    return is_whole_ ? "written" : "maybe_written";             // views share a version
  }

  const char* start;
  size_t bytes;
  bool is_dense, is_result;

 private:
  // As `data_ptr()` does, this gives a lazily cloned tensor its own memory before the backend
  // would.
  static const char* address_of(c10::TensorImpl& tensor) {
    return tensor.has_storage() ? static_cast<const char*>(tensor.mutable_data()) : nullptr;
  }

  // FSDP shrinks a storage to nothing under the tensors that use it.
  bool is_within(const c10::Storage& storage) const {
    return reinterpret_cast<uintptr_t>(start) + bytes <=
           reinterpret_cast<uintptr_t>(storage.data()) + storage.nbytes();
  }

  static uint64_t shape_of(const c10::TensorImpl& tensor) {
    uint64_t hash = 1;
    for (const int64_t size : tensor.sizes()) hash = mix(hash, size);
    return hash;
  }

  const char* change_of_memory(c10::TensorImpl& tensor) const {
    if (is_freed()) return "freed";
    const bool has_same_storage =
        tensor.unsafe_storage().unsafeGetStorageImpl() == storage_._unsafe_get_target();
    if (address_of(tensor) != start) return has_same_storage ? "resized" : "swapped";
    if (sample_.empty()) return nullptr;
    if (!is_within(tensor.storage())) return "resized";  // and given its old address again
    return sample_ != std::string_view(start, sample_.size()) ? "written" : nullptr;
  }

  bool has_new_version(const c10::TensorImpl& tensor) const {
    const c10::VariableVersion& counter = tensor.version_counter();
    return has_version_ && counter.enabled() && counter.current_version() != version_;
  }

  void remember_version(const c10::TensorImpl& tensor) {
    if (has_new_version(tensor)) version_ = tensor.version_counter().current_version();
  }

  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor_;
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  std::string sample_;  // the first bytes of a message
  uint64_t shape_;
  uint32_t version_ = 0;
  bool is_whole_, has_version_;
};

struct BufferObject {
  PyObject base;
  Buffer buffer;
};
inline PyTypeObject* buffer_type;

inline bool is_native_buffer(PyObject* object) { return Py_IS_TYPE(object, buffer_type); }

inline Buffer& buffer_in(PyObject* object) {
  return reinterpret_cast<BufferObject*>(object)->buffer;
}

inline Ref wrap_buffer(Buffer buffer) {
  Ref object = Ref::of(buffer_type->tp_alloc(buffer_type, 0));
  new (&buffer_in(object)) Buffer(std::move(buffer));
  return object;
}

namespace buffer_methods {

inline void deallocate(PyObject* self) {
  buffer_in(self).~Buffer();
  buffer_type->tp_free(self);
  Py_DECREF(buffer_type);
}

inline PyObject* change(PyObject* self, PyObject*) {
  return returning_to_python(
      [&] { return Ref::of(Py_BuildValue("z", buffer_in(self).take_change())); });
}

inline PyObject* sync_version(PyObject* self, PyObject*) {
  buffer_in(self).sync_version();
  Py_RETURN_NONE;
}

inline PyObject* is_freed(PyObject* self, void*) {
  return PyBool_FromLong(buffer_in(self).is_freed());
}

inline PyObject* is_result(PyObject* self, void*) {
  return PyBool_FromLong(buffer_in(self).is_result);
}

inline PyObject* span(PyObject* self, void*) {
  return returning_to_python([&] {
    const Buffer& buffer = buffer_in(self);
    const auto start = reinterpret_cast<uintptr_t>(buffer.start);
    Ref span = new_instance(Span::type);
    Span::start.set(span, new_int(start));
    Span::end.set(span, new_int(start + buffer.bytes));
    Span::dense.set(span, as_bool(buffer.is_dense));
    return span;
  });
}

}  // namespace buffer_methods

inline void make_buffer_type() {
  using namespace buffer_methods;
  static PyMethodDef methods[] = {
      {"change", change, METH_NOARGS}, {"sync_version", sync_version, METH_NOARGS}, {}};
  static PyGetSetDef properties[] = {
      {"is_freed", is_freed}, {"is_result", is_result}, {"span", span}, {}};
  static PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
                                {Py_tp_methods, methods},
                                {Py_tp_getset, properties},
                                {}};
  static PyType_Spec spec = {"_commsan_native.Buffer", sizeof(BufferObject), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  buffer_type = reinterpret_cast<PyTypeObject*>(Ref::of(PyType_FromSpec(&spec)).release());
}

}  // namespace commsan
