// The wrappers of ProcessGroup's issuing methods and of Work.wait, as in calls/wrappers.py.
//
// Each is a built-in function whose `self` is a pair: the method that it wraps, and the Python
// wrapper that it has replaced.
#pragma once

#include "tracking.h"

namespace commsan {

inline Bound after_issue_in_python{"after_issue"}, on_wait_error{"on_wait_error"};

struct Arguments {
  PyObject* const* values;
  Py_ssize_t count;
  PyObject* keywords;

  PyObject* pass_to(PyObject* function) const {
    return PyObject_Vectorcall(function, values, count, keywords);
  }
};

// Returns false, having done nothing, if this is for Python.
inline bool after_issue(PyObject* journal, PyObject* thread, PyObject* work) {
  if (has_failed_part() || !ThreadState::look.is_none(thread) ||
      !ThreadState::batch.is_none(thread)) {
    return false;
  }
  const Ref ref(ThreadState::issued.of(thread)), op(ThreadState::pending.of(thread));
  if (ref == Py_None) return op == Py_None;
  end_waiting(thread);
  if (op != Py_None) {
    ThreadState::pending.set(thread, Py_None);
    if (track(journal, op, work)) return true;
    ThreadState::pending.set(thread, op);
    return false;
  }
  if (work == Py_None) {
    finish(journal, ref, kDone);
    on_completed(ref);
  } else {
    ThreadState::blocking.set(thread, ref);
    ThreadState::blocking_work.set(thread, id_of(work));
  }
  return true;
}

inline PyObject* issuing(PyObject* pair, PyObject* const* values, Py_ssize_t count,
                         PyObject* keywords) {
  const Arguments arguments{values, count, keywords};
  PyObject* original = PyTuple_GET_ITEM(pair, 0);
  if (count == 0 || Session::journal.is_none(session)) return arguments.pass_to(original);
  return returning_to_python([&] {
    const Ref journal = current_journal(), thread = this_thread();
    ThreadState::group.set(thread, values[0]);
    ThreadState::options.set(thread, count > 1 ? values[count - 1] : Py_None);
    ThreadState::issued.set(thread, Py_None);
    PyObject* result = arguments.pass_to(original);
    ThreadState::group.set(thread, Py_None);
    ThreadState::options.set(thread, Py_None);
    if (result == nullptr) {
      if (!ThreadState::issued.is_none(thread)) end_waiting(thread);
      ThreadState::pending.set(thread, Py_None);
      ThreadState::look.set(thread, Py_None);
    }
    Ref work = Ref::of(result);
    if (!after_issue(journal, thread, work)) {
      call(after_issue_in_python, journal, thread, values[0], work);
    }
    return work;
  });
}

inline Ref wait_for(PyObject* journal, PyObject* thread, PyObject* ref, PyObject* wait,
                    const Arguments& arguments, bool is_blocking) {
  const bool may_time_out = arguments.count > 1 || arguments.keywords != nullptr;
  const Ref refs = new_tuple(ref);
  begin_waiting(thread, refs, may_time_out);
  const uint64_t began = is_blocking ? 0 : monotonic_ns();
  PyObject* result = arguments.pass_to(wait);
  end_waiting(thread);
  if (result == nullptr && PyErr_ExceptionMatches(PyExc_Exception)) {
    FetchedError error;
    call(on_wait_error, journal, refs, as_bool(may_time_out));
    error.restore();
  }
  Ref returned = Ref::of(result);
  finish(journal, ref, kDone, began);
  on_completed(ref);
  return returned;
}

inline PyObject* waiting(PyObject* pair, PyObject* const* values, Py_ssize_t count,
                         PyObject* keywords) {
  const Arguments arguments{values, count, keywords};
  PyObject *original = PyTuple_GET_ITEM(pair, 0), *in_python = PyTuple_GET_ITEM(pair, 1);
  if (count == 0 || Session::journal.is_none(session)) return arguments.pass_to(original);
  if (has_failed_part()) return arguments.pass_to(in_python);
  return returning_to_python([&] {
    const Ref journal = current_journal(), thread = this_thread();
    const Ref key = is_empty(handles) ? Ref() : id_of(values[0]);
    Ref op, ref;
    if (const Ref batch{key != nullptr ? find(handles, key) : nullptr}) {
      op = only_uneventful(batch);
      if (op != nullptr) ref = Ref(PendingOp::ref.of(op));
    } else if (PyLong_AsVoidPtr(ThreadState::blocking_work.of(thread)) == values[0] &&
               !ThreadState::blocking.is_none(thread)) {
      ref = Ref(ThreadState::blocking.of(thread));
    }
    // A receive from any source has no lane until Python has asked for its sender.
    if (ref == nullptr || Signature::lane.is_none(OpRef::signature.of(ref))) {
      return Ref::of(arguments.pass_to(in_python));
    }
    ThreadState::blocking.set(thread, Py_None);
    if (op != nullptr) untrack(key, op);
    return wait_for(journal, thread, ref, original, arguments, op == nullptr);
  });
}

// Returns a method of the kind that pybind11 makes, and so never takes for an override.
inline Ref new_wrapper(const char* name, const char* doc, PyObject* pair) {
  const auto function = std::string_view(name) == "wait" ? waiting : issuing;
  // The definition must outlive the method, which lasts as long as the process.
  auto* definition = new PyMethodDef{
      strdup(name), reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)),
      METH_FASTCALL | METH_KEYWORDS, doc != nullptr ? strdup(doc) : nullptr};
  return Ref::of(PyInstanceMethod_New(Ref::of(PyCFunction_New(definition, pair))));
}

}  // namespace commsan
