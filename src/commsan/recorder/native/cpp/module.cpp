// The extension module that hot_path.py drives. This is the only file that is compiled.
// clang-format off
#include "cpython.h"  // Python.h must come first
// clang-format on

#include "kernels.h"
#include "sketch.h"
#include "wrappers.h"

namespace commsan {
namespace {

PyObject* bind(PyObject*, PyObject* objects) {
  return returning_to_python([&] {
    Bound::bind_all(objects);
    Slot::bind_all();
    make_buffer_type();
    return Ref(Py_None);
  });
}

PyObject* prove_layout(PyObject*, PyObject*) {
  return returning_to_python([] { return Ref(as_bool(prove_frame_layout())); });
}

// Takes a list of (name, position of the group, of the reduction, of async_op).
PyObject* start(PyObject*, PyObject* operators) {
  return returning_to_python([&] {
    for (Py_ssize_t index = 0; index < PyList_Size(operators); index++) {
      const char* name;
      Positions at;
      if (!PyArg_ParseTuple(PyList_GetItem(operators, index), "siii", &name, &at.group,
                            &at.reduce_op, &at.async_op)) {
        throw PythonError();
      }
      const std::string ours = std::string("commsan::") + name;
      auto kernel = std::make_unique<OperatorKernel>(
          c10::Dispatcher::singleton().findSchemaOrThrow(ours.c_str(), ""), at);
      register_kernel("c10d", name, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
    }
    register_kernel("_c10d_functional", "wait_tensor",
                    torch::CppFunction::makeFromBoxedFunction<wait_tensor_kernel>());
    return Ref(Py_None);
  });
}

PyObject* stop(PyObject*, PyObject*) {
  is_exiting = true;
  Py_RETURN_NONE;
}

PyObject* after_fork(PyObject*, PyObject*) {
  last_thread = 0;
  Py_RETURN_NONE;
}

PyObject* wrapper(PyObject*, PyObject* arguments) {
  const char *name, *doc;
  PyObject* pair;
  if (!PyArg_ParseTuple(arguments, "szO!", &name, &doc, &PyTuple_Type, &pair)) return nullptr;
  return returning_to_python([&] { return new_wrapper(name, doc, pair); });
}

PyObject* calls(PyObject*, PyObject*) { return PyLong_FromUnsignedLongLong(calls_recorded); }

PyObject* stack_key(PyObject*, PyObject*) {
  return returning_to_python([] { return as_key(hash_own_stack().value_or(0)); });
}

PyObject* write_json(PyObject*, PyObject* arguments) {
  PyObject* ring;
  const char* text;
  Py_ssize_t length;
  if (!PyArg_ParseTuple(arguments, "O!s#", Ring::type.as_type(), &ring, &text, &length)) {
    return nullptr;
  }
  return returning_to_python([&] { return put_json(ring, text, length); });
}

PyObject* as_method(PyObject*, PyObject* function) { return PyInstanceMethod_New(function); }

PyMethodDef functions[] = {
    {"bind", bind, METH_O},
    {"prove_frame_layout", prove_layout, METH_NOARGS},
    {"start", start, METH_O},
    {"stop", stop, METH_NOARGS},
    {"after_fork", after_fork, METH_NOARGS},
    {"wrapper", wrapper, METH_VARARGS},
    {"calls", calls, METH_NOARGS},
    {"sketch", sketch::of_tensor, METH_O},
    {"stack_key", stack_key, METH_NOARGS},
    {"put_json", write_json, METH_VARARGS},
    {"as_method", as_method, METH_O},
    {},
};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_commsan_native", nullptr, -1, functions};

}  // namespace
}  // namespace commsan

PyMODINIT_FUNC PyInit__commsan_native() { return PyModule_Create(&commsan::definition); }
