// The little of CPython's API that the rest needs, with references counted by scope.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include <atomic>
#include <exception>
#include <utility>

#ifdef Py_GIL_DISABLED
#error "the native recorder relies on the GIL"
#endif

namespace commsan {

// Thrown while a Python exception is set.
struct PythonError : std::exception {};

// Set at exit, before torch removes the Python kernels and Python begins to end daemon threads. It
// ends one by unwinding its stack without the GIL, so references are no longer released by scope.
inline std::atomic<bool> is_exiting{false};

// An owned reference. One is needed for whatever is used after an allocation or a call, either of
// which can run a finalizer and so let other threads change the object that held it.
class Ref {
 public:
  Ref() = default;
  explicit Ref(PyObject* borrowed) : object_(Py_XNewRef(borrowed)) {}
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref&& other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  [[gnu::always_inline]] ~Ref() {
    if (object_ != nullptr && !is_exiting) Py_DECREF(object_);
  }

  // Takes what an API function has returned, which is null after an error.
  static Ref of(PyObject* result) {
    if (result == nullptr) throw PythonError();
    Ref ref;
    ref.object_ = result;
    return ref;
  }

  PyObject* release() { return std::exchange(object_, nullptr); }
  operator PyObject*() const { return object_; }

 private:
  PyObject* object_ = nullptr;
};

class Gil {
 public:
  Gil() : state_(PyGILState_Ensure()) {}
  Gil(const Gil&) = delete;
  ~Gil() {
    if (Py_IsInitialized()) PyGILState_Release(state_);
  }

 private:
  PyGILState_STATE state_;
};

inline void check(int status) {
  if (status < 0) throw PythonError();
}

inline Ref new_int(unsigned long long value) { return Ref::of(PyLong_FromUnsignedLongLong(value)); }

inline Ref new_tuple(PyObject* item) { return Ref::of(PyTuple_Pack(1, item)); }

// Python's `id`.
inline Ref id_of(const void* object) { return new_int(reinterpret_cast<uintptr_t>(object)); }

inline PyObject* as_bool(bool value) { return value ? Py_True : Py_False; }

// Returns a borrowed value, or null. No key of ours can fail to hash.
inline PyObject* find(PyObject* dict, PyObject* key) { return PyDict_GetItemWithError(dict, key); }

inline void discard(PyObject* dict, PyObject* key) {
  if (find(dict, key) != nullptr) check(PyDict_DelItem(dict, key));
}

inline bool is_empty(PyObject* dict) { return PyDict_GET_SIZE(dict) == 0; }

template <typename... Arguments>
Ref call(PyObject* function, const Arguments&... arguments) {
  PyObject* values[] = {nullptr, static_cast<PyObject*>(arguments)...};
  return Ref::of(PyObject_Vectorcall(function, values + 1, sizeof...(arguments), nullptr));
}

// Whether this thread is in an `except` block.
inline bool is_handling_exception() {
  PyObject *type, *value, *traceback;
  PyErr_GetExcInfo(&type, &value, &traceback);
  const bool is_handling = value != nullptr && value != Py_None;
  for (PyObject* each : {type, value, traceback}) Py_XDECREF(each);
  return is_handling;
}

// Takes the exception that is set, so that Python can be called before it is raised again.
class FetchedError {
 public:
  FetchedError() { PyErr_Fetch(&type_, &value_, &traceback_); }
  FetchedError(const FetchedError&) = delete;
  ~FetchedError() {
    if (is_exiting) return;
    for (PyObject* each : {type_, value_, traceback_}) Py_XDECREF(each);
  }

  PyObject* exception() {
    PyErr_NormalizeException(&type_, &value_, &traceback_);
    if (traceback_ != nullptr) PyException_SetTraceback(value_, traceback_);
    return value_;
  }

  void restore() {
    PyErr_Restore(type_, value_, traceback_);
    type_ = value_ = traceback_ = nullptr;
  }

 private:
  PyObject *type_, *value_, *traceback_;
};

// Runs `body` for a caller in Python.
template <typename Body>
PyObject* returning_to_python(const Body& body) {
  try {
    return body().release();
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
}

}  // namespace commsan
