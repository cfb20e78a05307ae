// The BackendSelect kernels. They record a call whose signature and site Python has seen before,
// and pass any other to the kernel in calls/kernels.py. The GIL is released before either goes on.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/Type.h>
#include <torch/library.h>

#include <list>

#include "arguments.h"
#include "tracking.h"

namespace commsan {

inline Bound known_calls{"known_calls"}, known_sites{"known_sites"};
inline Bound known_buckets{"known_buckets"}, lookups{"lookups"};
inline Bound awaited{"awaited"}, awaited_limit{"awaited_limit"}, torch_c{"torch_c"};
inline Bound subject_of{"subject_of"}, on_issue_error{"on_issue_error"}, on_failure{"on_failure"};

inline uint64_t calls_recorded = 0;

constexpr c10::DispatchKeySet kLaterKeys(c10::DispatchKeySet::FULL_AFTER,
                                         c10::DispatchKey::BackendSelect);

// A kernel cannot raise a Python exception. One that is meant for the job, as KeyboardInterrupt is,
// is raised at the main thread's next instruction, which is where the signal would have led to it.
inline void pass_on_python_error() {
  const bool may_be_ours = PyErr_ExceptionMatches(PyExc_Exception);
  auto fetched = std::make_unique<FetchedError>();
  if (may_be_ours ||
      PyThread_get_thread_ident() != PyLong_AsUnsignedLong(Session::main_thread.of(session))) {
    PyObject* answer = PyObject_CallOneArg(on_failure, fetched->exception());
    const bool is_jobs = answer == Py_True;
    Py_XDECREF(answer);
    PyErr_Clear();
    if (!is_jobs) return;
  }
  const auto raise = [](void* error) {
    std::unique_ptr<FetchedError>(static_cast<FetchedError*>(error))->restore();
    return -1;
  };
  Py_AddPendingCall(raise, fetched.release());
}

// Runs `body` with the GIL, and keeps its failures from the job.
template <typename Body>
void with_python(const Body& body) {
  if (!Py_IsInitialized()) return;
  const Gil gil;
  // torch's python_error leaves its exception set while it unwinds.
  FetchedError in_flight;
  PyObject* result = returning_to_python([&] {
    body();
    return Ref(Py_None);
  });
  if (result == nullptr) pass_on_python_error();
  Py_XDECREF(result);
  in_flight.restore();
}

inline bool is_capturing_graph() {
  static PyObject* const name = PyUnicode_InternFromString("_cuda_isCurrentStreamCapturing");
  return Ref::of(PyObject_CallMethodNoArgs(torch_c, name)) == Py_True;
}

// Returns the key of a functional collective's result in `awaited`, or null.
inline Ref address_of_result(const at::Tensor& tensor) {
  const bool has_address = tensor.layout() == c10::kStrided && tensor.has_storage();
  return has_address ? id_of(tensor.mutable_data_ptr()) : Ref();
}

class OperatorKernel : public c10::OperatorKernel {
 public:
  OperatorKernel(c10::OperatorHandle in_python, Positions at)
      : in_python_(std::move(in_python)), at_(at), count_(in_python_.schema().arguments().size()) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    if (keys.has(c10::DispatchKey::Meta) || is_exiting) {
      return op.redispatchBoxed(keys & kLaterKeys, stack);
    }
    const Values values = torch::jit::last(*stack, count_);
    const auto hash = hash_arguments(mix(keys.raw_repr(), this), values, at_);
    Call call;
    with_python([&] { record(values, hash, call); });
    if (call.route == Route::kPython) return in_python_.redispatchBoxed(keys, stack);
    try {
      op.redispatchBoxed(keys & kLaterKeys, stack);
    } catch (const std::exception& error) {
      if (call.route == Route::kRecorded) with_python([&] { end(call, &error); });
      throw;
    }
    // A wrapper does this for its own call, which saves taking the GIL once more.
    if (call.without_wrapper != nullptr) with_python([&] { end(call, nullptr); });
  }

 private:
  enum class Route : uint8_t { kUnrecorded, kPython, kRecorded };
  struct Call {
    Route route = Route::kUnrecorded;
    PyObject* without_wrapper = nullptr;  // owns the OpRef of a call from C++
  };

  void record(Values values, std::optional<uint64_t> hash, Call& call) const {
    const Ref journal = current_journal();
    if (journal == nullptr || is_exiting) return;
    call.route = Route::kPython;
    const Ref thread = this_thread();
    ThreadState::keys.set(thread, Py_None);
    ThreadState::recorded.set(thread, Py_None);
    const bool from_python = !ThreadState::group.is_none(thread);
    // An autograd thread has no Python frames: its work is the main thread's backward().
    const auto site =
        from_python || PyEval_GetFrame() != nullptr
            ? hash_own_stack()
            : hash_stack_of_thread(PyLong_AsUnsignedLong(Session::main_thread.of(session)));
    if (!hash || !site || !ThreadState::batch.is_none(thread)) return;

    // In older releases of torch, Python knows the reduction only if the method was given options.
    const uint64_t caller = mix(*hash, Py_TYPE(ThreadState::options.of(thread)));
    const Ref call_key = as_key(mix(caller, ThreadState::group.of(thread)));
    const Ref site_key = as_key(mix(*site, from_python));
    const Ref known(find(known_calls, call_key)), stack(find(known_sites, site_key));
    // Another group can have the address of one that has been freed.
    if (known == nullptr || stack == nullptr ||
        commsan::call(KnownCall::group.of(known)) == Py_None) {
      return ThreadState::keys.set(thread, Ref::of(PyTuple_Pack(2, +call_key, +site_key)));
    }
    const bool is_async = from_python && (at_.async_op < 0 || values[at_.async_op].toBool());
    if (needs_python(thread, known, stack, from_python, is_async)) return;

    const bool is_followed = is_async && !Stack::is_waited_at_once.is_true(stack);
    Ref buffers;
    try {
      if (is_followed) buffers = buffers_of(known, values, at_);
    } catch (const c10::Error&) {
      return;  // Python meets the same error, and gives up only on buffers
    }
    Ref subject(ThreadState::subject.of(thread));
    if (subject == Py_None && Stack::lookups_left.int_of(stack) != 0) {
      subject = look_up_subject(known, flattened(values[0]), stack);
    }
    const Kind kind = from_python ? kIssue : kIssueNative;
    Ref ref = issue(journal, KnownCall::signature.of(known), stack, kind, subject);
    call.route = Route::kRecorded;
    calls_recorded++;
    if (from_python) {
      ThreadState::group.set(thread, Py_None);  // calls that this one leads to are not its own
      ThreadState::issued.set(thread, ref);
      if (is_followed) ThreadState::pending.set(thread, new_pending_op(ref, buffers));
    } else {
      expect_wait(ref, values[0]);
    }
    // Fingerprints are taken in Python, whose kernel then carries on from here.
    if (!Journal::on_finish.is_none(journal)) {
      ThreadState::recorded.set(thread, ref);
      call.route = Route::kPython;
      return;
    }
    if (!from_python) call.without_wrapper = Py_NewRef(+ref);
    begin_waiting(thread, new_tuple(ref), false);  // issuing can block
  }

  static bool needs_python(PyObject* thread, PyObject* known, PyObject* stack, bool from_python,
                           bool is_async) {
    if (has_failed_part() || is_handling_exception()) return true;
    if (!ThreadState::connection.is_none(thread)) return true;
    if (from_python && Stack::looks_left.int_of(stack) != 0) return true;
    if (is_async && (KnownCall::is_followed_in_python.is_true(known) || is_watching_on_host())) {
      return true;
    }
    return Signature::may_be_captured.is_true(KnownCall::signature.of(known)) &&
           is_capturing_graph();
  }

  // As `subject_of` begins.
  static Ref look_up_subject(PyObject* known, const Tensors& tensors, PyObject* stack) {
    const Ref list = as_python_list(tensors);
    PyObject* kind = KnownCall::kind.of(known);
    if (tensors.size() == 1 && PyUnicode_CompareWithASCIIString(kind, "all_reduce") == 0) {
      if (PyObject* entry = find(known_buckets, id_of(PyList_GET_ITEM(+list, 0)))) {
        Stack::lookups_left.set(stack, lookups);
        return Ref(PyTuple_GET_ITEM(entry, 1));
      }
    }
    return call(subject_of, kind, list, stack);
  }

  static void expect_wait(PyObject* ref, const c10::IValue& results) {
    for (const at::Tensor* tensor : flattened(results)) {
      if (PyDict_GET_SIZE(+awaited) >= PyLong_AsSsize_t(awaited_limit)) PyDict_Clear(awaited);
      if (const Ref key = address_of_result(*tensor)) check(PyDict_SetItem(awaited, key, ref));
    }
  }

  static void end(const Call& call, const std::exception* error) {
    const Ref thread = this_thread();
    const Ref ref = call.without_wrapper != nullptr ? Ref::of(call.without_wrapper)
                                                    : Ref(ThreadState::issued.of(thread));
    end_waiting(thread);
    if (error == nullptr || ref == Py_None) return;
    const auto* torchs = dynamic_cast<const c10::Error*>(error);
    const char* text = torchs != nullptr ? torchs->what_without_backtrace() : error->what();
    const std::string type = c10::demangle(typeid(*error).name());
    commsan::call(on_issue_error, ref, Ref::of(PyUnicode_FromString(type.c_str())),
                  Ref::of(PyUnicode_DecodeUTF8(text, std::strlen(text), "replace")));
  }

  c10::OperatorHandle in_python_;  // an operator of ours, with the same arguments
  Positions at_;
  size_t count_;
};

inline void wait_tensor_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                               torch::jit::Stack* stack) {
  PyObject* wait = nullptr;  // owns the journal and the OpRef, while the GIL is not held
  if (!keys.has(c10::DispatchKey::Meta) && !is_exiting) {
    with_python([&] {
      const Ref journal = current_journal(), key = address_of_result(stack->back().toTensor());
      const Ref ref(journal != nullptr && key != nullptr ? find(awaited, key) : nullptr);
      if (ref == nullptr) return;
      discard(awaited, key);
      wait = Ref::of(PyTuple_Pack(2, +journal, +ref)).release();
      begin_waiting(this_thread(), new_tuple(ref), false);
    });
  }
  const uint64_t began = monotonic_ns();
  const auto end = [&](Kind kind) {
    if (wait == nullptr) return;
    with_python([&] {
      const Ref owned = Ref::of(wait);
      end_waiting(this_thread());
      finish(PyTuple_GET_ITEM(wait, 0), PyTuple_GET_ITEM(wait, 1), kind, kind == kDone ? began : 0);
    });
  };
  try {
    op.redispatchBoxed(keys & kLaterKeys, stack);
  } catch (const std::exception&) {
    end(kFailed);
    throw;
  }
  end(kDone);
}

// Puts a kernel in the place of the Python one. That one stays registered beneath it, since it may
// be running. Neither is ever removed.
inline void register_kernel(const char* space, const char* name, torch::CppFunction kernel) {
  struct Silence : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard no_warning_of_the_override(&silence);
  static auto* const libraries = new std::list<torch::Library>();
  libraries->emplace_back(torch::Library::IMPL, space, c10::DispatchKey::BackendSelect, __FILE__,
                          __LINE__);
  libraries->back().impl(name, std::move(kernel));
}

}  // namespace commsan
