// Follows asynchronous operations to which nothing unusual happens.
//
// Each function stands for the one of its name in async_ops/tracking.py, and leaves to that one
// every operation that is watched, copied or changed.
#pragma once

#include "buffer.h"
#include "journal.h"

namespace commsan {

inline Bound handles{"handles"}, pending{"pending"}, watched{"watched"};
inline Bound pending_limit{"pending_limit"}, repeated_drops{"repeated_drops"}, work_type{"Work"};
inline Bound on_completed_in_python{"on_completed"}, on_dropped_in_python{"on_handle_dropped"};

inline Ref new_pending_op(PyObject* ref, PyObject* buffers) {
  Ref op = new_instance(PendingOp::type);
  PyObject* signature = OpRef::signature.of(ref);
  PendingOp::ref.set(op, ref);
  PendingOp::fields.set(op, Signature::fields.of(signature));
  PendingOp::traits.set(op, Signature::traits.of(signature));
  PendingOp::buffers.set(op, buffers);
  PendingOp::is_dropped.set(op, Py_False);
  PendingOp::others_completed.set(op, Py_False);
  static PyObject* const no_exception = id_of(Py_None).release();
  PendingOp::handled_at_issue.set(op, no_exception);
  for (const Slot* unset : {&PendingOp::handle, &PendingOp::send_copy, &PendingOp::answer,
                            &PendingOp::last_raised, &PendingOp::skipped_by}) {
    unset->set(op, Py_None);
  }
  return op;
}

template <typename Predicate>
bool all_buffers(PyObject* op, const Predicate& holds) {
  PyObject* buffers = PendingOp::buffers.of(op);
  for (Py_ssize_t at = 0; at < PyList_GET_SIZE(buffers); at++) {
    if (!holds(PyList_GET_ITEM(buffers, at))) return false;
  }
  return true;
}

// Whether a check of the operation's buffers would find nothing, and nothing else holds them.
inline bool is_uneventful(PyObject* op) {
  if (find(watched, op) != nullptr || !PendingOp::send_copy.is_none(op)) return false;
  try {
    return all_buffers(op, [](PyObject* buffer) {
      return is_native_buffer(buffer) && buffer_in(buffer).is_untouched();
    });
  } catch (const std::exception&) {
    return false;  // Python meets the same error, and keeps it from the job
  }
}

// Whether `before_issue` in watch.py has any buffers to compare a new operation's with.
inline bool is_watching_on_host() {
  PyObject* op;
  for (Py_ssize_t position = 0; PyDict_Next(watched, &position, &op, nullptr);) {
    const Ref runs_ahead = Ref::of(PyObject_GetAttrString(PendingOp::traits.of(op), "runs_ahead"));
    if (runs_ahead != Py_True) return true;
  }
  return false;
}

// Returns the operation that a handle stands for if there is just one, and it is uneventful.
inline Ref only_uneventful(PyObject* batch) {
  Ref op(PyList_GET_SIZE(batch) == 1 ? PyList_GET_ITEM(batch, 0) : nullptr);
  return op != nullptr && is_uneventful(op) ? std::move(op) : Ref();
}

inline void untrack(PyObject* key, PyObject* op) {
  discard(handles, key);
  discard(pending, op);
}

// The callback of the weak reference to a handle. Python records the first few drops of a kind,
// and says when it has had enough of them.
inline PyObject* on_handle_dropped(PyObject* handle_id, PyObject*) {
  return returning_to_python([&] {
    const Ref key(handle_id);
    const Ref batch(find(handles, key));
    if (batch == nullptr) return Ref(Py_None);
    const bool is_usual = !has_failed_part() && !is_handling_exception();
    const Ref op = is_usual ? only_uneventful(batch) : Ref();
    if (op == nullptr) return call(on_dropped_in_python, key);

    const uint64_t site = hash_own_stack().value_or(0);
    const uint64_t origin = mix(site, OpRef::stack.of(PendingOp::ref.of(op)));
    const Ref kind = as_key(mix(origin, PendingOp::others_completed.is_true(op)));
    if (find(repeated_drops, kind) == nullptr) return call(on_dropped_in_python, key, kind);
    PendingOp::is_dropped.set(op, Py_True);
    untrack(key, op);
    return Ref(Py_None);
  });
}

// A subclass with its own `wait` bypasses our wrapper.
inline bool has_wrapped_wait(PyObject* work) {
  if (Py_IS_TYPE(work, work_type.as_type())) return true;
  static PyObject* const name = PyUnicode_InternFromString("wait");
  const Ref own = Ref::of(PyObject_GetAttr(reinterpret_cast<PyObject*>(Py_TYPE(work)), name));
  return own == Ref::of(PyObject_GetAttr(work_type, name));
}

// Returns false, having done nothing, if this is for Python.
inline bool track(PyObject* journal, PyObject* op, PyObject* work) {
  PyObject* ref = PendingOp::ref.of(op);
  const bool has_buffers = PyList_GET_SIZE(PendingOp::buffers.of(op)) != 0;
  const bool may_be_watched = has_buffers && Stack::watches_left.int_of(OpRef::stack.of(ref)) > 0;
  if (may_be_watched || !PendingOp::send_copy.is_none(op) || !all_buffers(op, is_native_buffer) ||
      PyDict_GET_SIZE(+pending) >= PyLong_AsSsize_t(pending_limit)) {
    return false;
  }
  if (work == Py_None || !has_wrapped_wait(work)) {
    finish(journal, ref, work == Py_None ? kDone : kHandedOver);
    return true;
  }
  const Ref key = id_of(work);
  if (find(handles, key) != nullptr) return false;

  static PyMethodDef callback = {"on_handle_dropped", on_handle_dropped, METH_O};
  const Ref on_dropped = Ref::of(PyCFunction_New(&callback, key));
  PendingOp::handle.set(op, Ref::of(PyWeakref_NewRef(work, on_dropped)));
  const Ref batch = Ref::of(PyList_New(1));
  PyList_SET_ITEM(+batch, 0, Py_NewRef(op));
  all_buffers(op, [](PyObject* buffer) {
    buffer_in(buffer).sync_version();  // Gloo may have raised it while it issued the call
    return true;
  });
  check(PyDict_SetItem(handles, key, batch));
  check(PyDict_SetItem(pending, op, Py_None));
  return true;
}

// Returns false if the completion of `ref` may end a pending operation. Python can then do the
// whole again, since nothing here is counted.
inline bool leaves_all_pending(PyObject* ref) {
  PyObject* signature = OpRef::signature.of(ref);
  if (Signature::is_p2p.is_true(signature)) return false;
  PyObject* each;
  for (Py_ssize_t position = 0; PyDict_Next(pending, &position, &each, nullptr);) {
    const Ref op(each);
    PyObject* earlier = PendingOp::ref.of(op);
    if (OpRef::slot.int_of(earlier) > OpRef::slot.int_of(ref)) break;
    PyObject* lane = Signature::lane.of(OpRef::signature.of(earlier));
    PyObject* answers = find(Signature::answers.of(signature), lane);
    if (answers == nullptr || PendingOp::is_dropped.is_true(op)) return false;
    PendingOp::others_completed.set(op, Py_True);
    if (answers == Py_True) {
      if (!is_uneventful(op)) return false;
      PendingOp::answer.set(op, ref);
    }
  }
  return true;
}

inline void on_completed(PyObject* ref) {
  if (!is_empty(pending) && !leaves_all_pending(ref)) call(on_completed_in_python, ref);
}

}  // namespace commsan
