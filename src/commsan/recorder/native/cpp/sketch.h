// The sketch of fingerprints/sketch.py, for a tensor in host memory. It reads each byte once, where
// torch needs three passes and dozens of calls. The sums must stay equal to that file's.
#pragma once

#include <c10/core/TensorImpl.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cpython.h"

// A cache may be shared between unlike machines, so the instructions are chosen at load.
#if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones)
#define COMMSAN_FOR_EACH_CPU __attribute__((target_clones("avx2", "default")))
#else
#define COMMSAN_FOR_EACH_CPU
#endif

namespace commsan::sketch {

using Type = c10::ScalarType;

constexpr size_t kSketchBytes = size_t{12} << 10U;
constexpr size_t kWordBytes = sizeof(uint64_t);
constexpr size_t kRowBytes = 509 * kWordBytes;
constexpr size_t kRowsAtOnce = 2;
constexpr size_t kBytesUnderGil = size_t{64} << 10U;

// Older compilers do not vectorise at -O2, and none may reorder a sum of floats.
using Words = uint64_t __attribute__((vector_size(32)));
using Longs = int64_t __attribute__((vector_size(32)));
using Pairs = uint32_t __attribute__((vector_size(32)));
using Doubles = double __attribute__((vector_size(32)));
using Floats = float __attribute__((vector_size(32)));
using FourFloats = float __attribute__((vector_size(16)));

// The precision is sketch.py's, so that a single value has the same norm in both.
template <Type type>
using Squares = std::conditional_t<type == Type::Double, Doubles,
                                   std::conditional_t<type == Type::Long, FourFloats, Floats>>;

template <Type type>
[[gnu::always_inline]] inline void add_squares(const Words& words, Squares<type>& squares) {
  if constexpr (type == Type::BFloat16) {
    const auto low = Floats(Pairs(words) << 16), high = Floats(Pairs(words) & 0xffff0000);
    squares += low * low + high * high;
  } else if constexpr (type == Type::Long) {
    const auto values = __builtin_convertvector(Longs(words), FourFloats);
    squares += values * values;
  } else {
    squares += Squares<type>(words) * Squares<type>(words);
  }
}

// The running sums of some neighbouring rows. Taking several at once hides the time of an addition.
template <Type type, size_t count>
struct Rows {
  Words sums[count] = {};
  Squares<type> squares[count] = {};

  template <size_t bytes>
  [[gnu::always_inline]] void add(const char* data, char* columns) {
    Words column = {};
    std::memcpy(&column, columns, bytes);
#pragma GCC unroll 4
    for (size_t row = 0; row < count; ++row) {
      Words words = {};
      std::memcpy(&words, data + row * kRowBytes, bytes);
      __builtin_prefetch(data + (row + count) * kRowBytes);  // harmless past the end
      column += words;
      sums[row] += words;
      add_squares<type>(words, squares[row]);
    }
    std::memcpy(columns, &column, bytes);
  }
};

template <typename Vector>
[[gnu::always_inline]] inline double sum_of_lanes(const Vector& squares) {
  double total = 0;
  for (size_t lane = 0; lane < sizeof(squares) / sizeof(squares[0]); ++lane) total += squares[lane];
  return total;
}

// Writes the sums of `count` rows, adds them to the columns, and returns the sum of their squares.
template <Type type, size_t count>
[[gnu::always_inline]] inline double add_rows(const char* data, char* row_sums, char* columns) {
  Rows<type, count> rows;
  size_t at = 0;
  for (; at + sizeof(Words) <= kRowBytes; at += sizeof(Words)) {
    rows.template add<sizeof(Words)>(data + at, columns + at);
  }
  rows.template add<kRowBytes % sizeof(Words)>(data + at, columns + at);
  double total = 0;
#pragma GCC unroll 4
  for (size_t row = 0; row < count; ++row) {
    const Words words = rows.sums[row];
    const uint64_t sum = words[0] + words[1] + words[2] + words[3];
    std::memcpy(row_sums + row * kWordBytes, &sum, kWordBytes);
    total += sum_of_lanes(rows.squares[row]);
  }
  return total;
}

inline size_t summed_rows(size_t size) { return size > kSketchBytes ? size / kRowBytes : 0; }

inline size_t folded_size(size_t size) {
  const size_t rows = summed_rows(size);
  return rows ? rows * kWordBytes + kRowBytes + size % kRowBytes : size;
}

// Writes the rows' sums, the columns' sums and the bytes left over. Returns the sum of squares.
template <Type type>
[[gnu::always_inline]] inline double fold_as(const char* data, size_t size, char* out) {
  const size_t rows = summed_rows(size);
  double total = 0;
  if (rows) {
    alignas(Words) char columns[kRowBytes] = {};
    size_t row = 0;
    for (; row + kRowsAtOnce <= rows; row += kRowsAtOnce) {
      total += add_rows<type, kRowsAtOnce>(data + row * kRowBytes, out + row * kWordBytes, columns);
    }
    for (; row < rows; ++row) {
      total += add_rows<type, 1>(data + row * kRowBytes, out + row * kWordBytes, columns);
    }
    std::memcpy(out + rows * kWordBytes, columns, kRowBytes);
    out += rows * kWordBytes + kRowBytes;
  }
  data += rows * kRowBytes;
  size -= rows * kRowBytes;
  std::memcpy(out, data, size);
  Squares<type> squares = {};
  for (size_t at = 0; at < size; at += sizeof(Words)) {
    Words words = {};
    if (at + sizeof(Words) <= size) {
      std::memcpy(&words, data + at, sizeof(Words));
    } else {
      std::memcpy(&words, data + at, size - at);
    }
    add_squares<type>(words, squares);
  }
  return total + sum_of_lanes(squares);
}

COMMSAN_FOR_EACH_CPU static double fold(Type type, const char* data, size_t size, char* out) {
  switch (type) {
    case Type::Float:
      return fold_as<Type::Float>(data, size, out);
    case Type::Double:
      return fold_as<Type::Double>(data, size, out);
    case Type::BFloat16:
      return fold_as<Type::BFloat16>(data, size, out);
    default:
      return fold_as<Type::Long>(data, size, out);
  }
}

inline Ref folded(Type type, const char* data, size_t size, double& squares) {
  Ref bytes = Ref::of(PyBytes_FromStringAndSize(nullptr, folded_size(size)));
  char* out = PyBytes_AsString(bytes);
  // Getting the GIL back from a busy thread takes milliseconds, so a short job keeps it.
  PyThreadState* thread = size > kBytesUnderGil ? PyEval_SaveThread() : nullptr;
  squares = fold(type, data, size, out);
  if (thread) PyEval_RestoreThread(thread);
  return bytes;
}

// Returns where a tensor's values lie in order in host memory, or null if it is not so simple.
inline const char* plain_values(const c10::TensorImpl& tensor) {
  const auto keys = tensor.key_set() - c10::autograd_dispatch_keyset_with_ADInplaceOrView -
                    c10::autocast_dispatch_keyset;
  if (keys != c10::DispatchKeySet(c10::DispatchKey::CPU) || !tensor.has_storage()) return nullptr;
  const Type type = c10::typeMetaToScalarType(tensor.dtype());
  const bool is_known =
      type == Type::Float || type == Type::Double || type == Type::BFloat16 || type == Type::Long;
  if (!is_known || !tensor.is_contiguous()) return nullptr;
  // FSDP shrinks a storage to nothing under the tensors that use it.
  const size_t end = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  return end <= tensor.storage().nbytes() ? static_cast<const char*>(tensor.data()) : nullptr;
}

// sketch(tensor._cdata) -> (sketch, sum of squares), or None for a tensor that is left to torch.
inline PyObject* of_tensor(PyObject*, PyObject* address) {
  return returning_to_python([&] {
    const auto* tensor = static_cast<const c10::TensorImpl*>(PyLong_AsVoidPtr(address));
    if (tensor == nullptr) throw PythonError();
    const char* data = plain_values(*tensor);
    if (data == nullptr) return Ref(Py_None);
    double squares = 0, unused = 0;
    const size_t size = tensor->numel() * tensor->itemsize();
    Ref sums = folded(c10::typeMetaToScalarType(tensor->dtype()), data, size, squares);
    while (static_cast<size_t>(PyBytes_Size(sums)) > kSketchBytes) {
      sums = folded(Type::Long, PyBytes_AsString(sums), PyBytes_Size(sums), unused);
    }
    return Ref::of(Py_BuildValue("Nd", sums.release(), squares));
  });
}

}  // namespace commsan::sketch
