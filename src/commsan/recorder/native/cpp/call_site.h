// Hashes a thread's Python stack, which is how a call site is recognised.
//
// The recorder keeps the code objects of every known site alive, so their addresses stay unique.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>

#include "cpython.h"
#if PY_VERSION_HEX < 0x030B0000
#include <frameobject.h>
#endif

namespace commsan {

inline uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9E3779B97F4A7C15ULL;
  return hash ^ (hash >> 29U);
}

inline uint64_t mix(uint64_t hash, const void* address) {
  return mix(hash, reinterpret_cast<uintptr_t>(address));
}

// Sixty bits are two digits of a Python int, which is quicker to make and to compare than three.
inline Ref as_key(uint64_t hash) { return new_int(hash >> 4U); }

#if PY_VERSION_HEX < 0x030B0000

// Before 3.11, frames are objects whose layout is public.
inline bool prove_frame_layout() { return true; }

inline std::optional<uint64_t> hash_stack(PyThreadState* thread) {
  uint64_t hash = 1;
  for (PyFrameObject* frame = thread->frame; frame != nullptr; frame = frame->f_back) {
    hash = mix(mix(hash, frame->f_code), frame->f_lasti);
  }
  return hash;
}

#else

// Offsets in CPython's private _PyInterpreterFrame.
struct FrameLayout {
  size_t previous, instruction;
};
inline std::optional<FrameLayout> proven_layout;

inline const void* pointer_at(const void* base, size_t offset) {
  const void* value;
  std::memcpy(static_cast<void*>(&value), static_cast<const char*>(base) + offset, sizeof value);
  return value;
}

inline const void* innermost_frame(PyThreadState* thread) {
#if PY_VERSION_HEX < 0x030D0000
  return thread->cframe->current_frame;
#else
  return thread->current_frame;
#endif
}

inline PyFrameObject* as_frame(PyObject* frame) { return reinterpret_cast<PyFrameObject*>(frame); }

inline Ref caller_of(PyObject* frame) {
  auto* caller = reinterpret_cast<PyObject*>(PyFrame_GetBack(as_frame(frame)));
  return caller != nullptr || PyErr_Occurred() ? Ref::of(caller) : Ref();
}

inline const void* instruction_of(PyObject* frame) {
  PyCodeObject* code = PyFrame_GetCode(as_frame(frame));
  Py_DECREF(code);  // the frame holds it
  return code->co_code_adaptive + PyFrame_GetLasti(as_frame(frame));
}

// Compares a layout with what the public API says of the three innermost frames. A pointer is
// followed only once a frame object has been found to hold the same one.
inline bool fits(const FrameLayout& layout) {
  constexpr size_t kDataInFrameObject = sizeof(PyObject) + sizeof(void*);
  Ref frame(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  const void* data = innermost_frame(PyThreadState_Get());
  for (int depth = 0; depth < 3; depth++) {
    if (frame == nullptr || pointer_at(frame, kDataInFrameObject) != data) return false;
    if (pointer_at(data, layout.instruction) != instruction_of(frame)) return false;
    data = pointer_at(data, layout.previous);
    frame = caller_of(frame);
  }
  return true;
}

// To be called from three Python functions that have called each other directly.
inline bool prove_frame_layout() {
  for (const FrameLayout layout : {FrameLayout{48, 56}, FrameLayout{8, 56}}) {  // 3.11, and later
    if (!proven_layout && fits(layout)) proven_layout = layout;
  }
  return proven_layout.has_value();
}

// Returns nothing where the stack cannot be read safely. The address of an instruction stands for
// both its code and its offset.
inline std::optional<uint64_t> hash_stack(PyThreadState* thread) {
  uint64_t hash = 1;
  if (proven_layout) {
    for (const void* data = innermost_frame(thread); data != nullptr;
         data = pointer_at(data, proven_layout->previous)) {
      hash = mix(hash, pointer_at(data, proven_layout->instruction));
    }
    return hash;
  }
  // The public API makes frame objects, which writer/frames.py explains is unsafe on other threads.
  if (thread != PyThreadState_Get()) return std::nullopt;
  for (Ref frame(reinterpret_cast<PyObject*>(PyEval_GetFrame())); frame != nullptr;
       frame = caller_of(frame)) {
    hash = mix(hash, instruction_of(frame));
  }
  return hash;
}

#endif

inline std::optional<uint64_t> hash_own_stack() { return hash_stack(PyThreadState_Get()); }

// The hash differs from the one that the thread itself would get there: it may have moved on by the
// time that Python reads its lines, which must not then be taken for those of its own calls.
inline std::optional<uint64_t> hash_stack_of_thread(unsigned long ident) {
  for (PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
       thread != nullptr; thread = PyThreadState_Next(thread)) {
    if (thread->thread_id != ident) continue;
    if (const auto hash = hash_stack(thread)) return mix(*hash, thread);
  }
  return std::nullopt;
}

}  // namespace commsan
