// The Python recorder's objects, which the native code reads and writes in place.
//
// There is no second copy of any state, and the GIL is its only lock. So either recorder can carry
// on what the other began, and no lock of ours is held across a fork or a call into torch.
#pragma once

#include <pthread.h>

#include <vector>

#include "cpython.h"

namespace commsan {

// An object that hot_path.py passes to `bind` under this name.
class Bound {
 public:
  explicit Bound(const char* name) : name_(name) { all().push_back(this); }
  operator PyObject*() const { return object_; }
  PyTypeObject* as_type() const { return reinterpret_cast<PyTypeObject*>(object_); }

  static void bind_all(PyObject* objects) {
    for (Bound* each : all()) {
      each->object_ = Ref::of(PyMapping_GetItemString(objects, each->name_)).release();
    }
  }

 private:
  static std::vector<Bound*>& all() {
    static std::vector<Bound*> instances;
    return instances;
  }

  const char* name_;
  PyObject* object_ = nullptr;
};

// An entry of a class's `__slots__`, read by its offset, which is many times faster than by name.
class Slot {
 public:
  Slot(const Bound& owner, const char* name) : owner_(owner), name_(name) { all().push_back(this); }

  PyObject* of(PyObject* object) const {
    PyObject* value = place(object);
    return value != nullptr ? value : Py_None;
  }
  long long int_of(PyObject* object) const { return PyLong_AsLongLong(of(object)); }
  bool is_true(PyObject* object) const { return of(object) == Py_True; }
  bool is_none(PyObject* object) const { return of(object) == Py_None; }
  [[gnu::always_inline]] void set(PyObject* object, PyObject* value) const {
    Py_XDECREF(std::exchange(place(object), Py_NewRef(value)));
  }

  static void bind_all() {
    for (Slot* each : all()) {
      const Ref member = Ref::of(PyObject_GetAttrString(each->owner_, each->name_));
      if (!Py_IS_TYPE(static_cast<PyObject*>(member), &PyMemberDescr_Type)) {
        PyErr_Format(PyExc_TypeError, "%s is not a slot", each->name_);
        throw PythonError();
      }
      each->offset_ = reinterpret_cast<PyMemberDescrObject*>(+member)->d_member->offset;
    }
  }

 private:
  static std::vector<Slot*>& all() {
    static std::vector<Slot*> instances;
    return instances;
  }
  PyObject*& place(PyObject* object) const {
    return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + offset_);
  }

  const Bound& owner_;
  const char* name_;
  Py_ssize_t offset_ = 0;
};

// Returns an object whose slots are all unset.
inline Ref new_instance(const Bound& type) {
  return Ref::of(type.as_type()->tp_alloc(type.as_type(), 0));
}

// Each namespace below stands for the Python class of its name, where the slots are explained.
#define COMMSAN_CLASS(name) \
  inline Bound type { #name }
#define COMMSAN_SLOT(name) \
  inline Slot name { type, #name }

// clang-format off
namespace Session {
COMMSAN_CLASS(Session);
COMMSAN_SLOT(journal); COMMSAN_SLOT(failed_parts); COMMSAN_SLOT(main_thread);
}
namespace Journal {
COMMSAN_CLASS(Journal);
COMMSAN_SLOT(ring); COMMSAN_SLOT(last_activity); COMMSAN_SLOT(on_finish);
COMMSAN_SLOT(_segment); COMMSAN_SLOT(_segment_end);
}
namespace Ring {
COMMSAN_CLASS(Ring);
COMMSAN_SLOT(_memory); COMMSAN_SLOT(_numbers);
}
namespace LaneCounter {
COMMSAN_CLASS(LaneCounter);
COMMSAN_SLOT(count);
}
namespace Signature {
COMMSAN_CLASS(Signature);
COMMSAN_SLOT(id); COMMSAN_SLOT(segment); COMMSAN_SLOT(lane); COMMSAN_SLOT(fields);
COMMSAN_SLOT(traits); COMMSAN_SLOT(is_p2p); COMMSAN_SLOT(may_be_captured); COMMSAN_SLOT(answers);
}
namespace Stack {
COMMSAN_CLASS(Stack);
COMMSAN_SLOT(id); COMMSAN_SLOT(segment); COMMSAN_SLOT(is_waited_at_once);
COMMSAN_SLOT(looks_left); COMMSAN_SLOT(lookups_left); COMMSAN_SLOT(watches_left);
}
namespace Subject {
COMMSAN_CLASS(Subject);
COMMSAN_SLOT(id); COMMSAN_SLOT(segment);
}
namespace OpRef {
COMMSAN_CLASS(OpRef);
COMMSAN_SLOT(slot); COMMSAN_SLOT(seq); COMMSAN_SLOT(signature); COMMSAN_SLOT(stack);
}
namespace KnownCall {
COMMSAN_CLASS(KnownCall);
COMMSAN_SLOT(signature); COMMSAN_SLOT(group); COMMSAN_SLOT(kind);
COMMSAN_SLOT(has_buffers); COMMSAN_SLOT(has_results); COMMSAN_SLOT(is_send);
COMMSAN_SLOT(backend_writes_versions); COMMSAN_SLOT(is_followed_in_python);
}
namespace PendingOp {
COMMSAN_CLASS(PendingOp);
COMMSAN_SLOT(ref); COMMSAN_SLOT(fields); COMMSAN_SLOT(traits); COMMSAN_SLOT(buffers);
COMMSAN_SLOT(handle); COMMSAN_SLOT(is_dropped); COMMSAN_SLOT(send_copy);
COMMSAN_SLOT(others_completed); COMMSAN_SLOT(answer); COMMSAN_SLOT(handled_at_issue);
COMMSAN_SLOT(last_raised); COMMSAN_SLOT(skipped_by);
}
namespace ThreadState {
COMMSAN_CLASS(ThreadState);
COMMSAN_SLOT(group); COMMSAN_SLOT(options); COMMSAN_SLOT(issued); COMMSAN_SLOT(pending);
COMMSAN_SLOT(look); COMMSAN_SLOT(blocking); COMMSAN_SLOT(blocking_work); COMMSAN_SLOT(batch);
COMMSAN_SLOT(connection); COMMSAN_SLOT(waiting); COMMSAN_SLOT(may_time_out);
COMMSAN_SLOT(subject); COMMSAN_SLOT(keys); COMMSAN_SLOT(recorded);
}
namespace Span {
COMMSAN_CLASS(Span);
COMMSAN_SLOT(start); COMMSAN_SLOT(end); COMMSAN_SLOT(dense);
}
// clang-format on

inline Bound session{"session"}, thread_states{"thread_states"}, nothing{"nothing"};

// Returns the journal, or null while nothing is recorded.
inline Ref current_journal() {
  PyObject* journal = Session::journal.of(session);
  return Ref(journal != Py_None ? journal : nullptr);
}

// Only Python knows what to leave out once a part of the recorder has failed.
inline bool has_failed_part() { return PySet_GET_SIZE(Session::failed_parts.of(session)) != 0; }

// The thread that asked last, and its state. Python replaces a state only after a fork.
inline unsigned long last_thread = 0;
inline PyObject* last_thread_state = nullptr;

inline Ref this_thread() {
  const unsigned long ident = pthread_self();
  if (ident == last_thread) return Ref(last_thread_state);
  Ref state = Ref::of(PyObject_GetItem(thread_states, new_int(ident)));
  const Ref released = last_thread_state != nullptr ? Ref::of(last_thread_state) : Ref();
  last_thread = ident;
  last_thread_state = Py_NewRef(+state);
  return state;
}

// Shows the sampler which operations this thread is blocked in.
inline void begin_waiting(PyObject* thread, PyObject* refs, bool may_time_out) {
  ThreadState::waiting.set(thread, refs);
  ThreadState::may_time_out.set(thread, as_bool(may_time_out));
}

inline void end_waiting(PyObject* thread) { ThreadState::waiting.set(thread, nothing); }

}  // namespace commsan
