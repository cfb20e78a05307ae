// The one file that is compiled. It includes the others.
#include <Python.h>

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/library.h>

PyMODINIT_FUNC PyInit__commsan_native() {
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_commsan_native", nullptr, -1, nullptr};
  return PyModule_Create(&module);
}
