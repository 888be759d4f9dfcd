// A Python function `call(arguments, returns_length)`, which also allocates the results and the scratch memory.
//
// It takes a third of the time of allocating in Python and going through tvm-ffi, and serves any library that has
// DLPack's exchange API. It returns the list of results, or False if the module has failed. Unless the arguments are
// valid and ready as they are, it returns None and runs nothing, which leaves copies and messages to `call.h`'s caller.
#pragma once
#include "call.h"

// From CPython's stable ABI. They are weak, so a module needs no Python to build or to load.
struct PyObject;
struct PyMethodDef { const char* name; void* function; int flags; const char* doc; };
#define PYTHON extern "C" __attribute__((weak))
PYTHON PyObject PyBool_Type, PyFloat_Type, PyLong_Type;
PYTHON PyObject *Py_BuildValue(const char*, ...), *PyBool_FromLong(long), *PyLong_FromLong(long), *PyTuple_New(long);
PYTHON PyObject *PyList_New(long), *PySequence_GetItem(PyObject*, long), *PyTuple_GetItem(PyObject*, long);
PYTHON PyObject *PyObject_CallFunctionObjArgs(PyObject*, ...), *PyObject_CallMethod(PyObject*, const char*, const char*, ...);
PYTHON PyObject *PyObject_Type(PyObject*), *PyCFunction_NewEx(PyMethodDef*, PyObject*, PyObject*);
PYTHON int PyTuple_SetItem(PyObject*, long, PyObject*), PyList_SetItem(PyObject*, long, PyObject*);
PYTHON long PySequence_Size(PyObject*), PyLong_AsLong(PyObject*), PyLong_AsLongAndOverflow(PyObject*, int*);
PYTHON double PyFloat_AsDouble(PyObject*);
PYTHON void *PyCapsule_GetPointer(PyObject*, const char*), *PyEval_SaveThread();
PYTHON void PyEval_RestoreThread(void*), PyErr_Clear(), Py_DecRef(PyObject*);
#undef PYTHON

namespace {
// An owned reference, or null.
struct Reference {
  ~Reference() { Py_DecRef(object); }
  PyObject* object = nullptr;
};

// An array library, from the tuple that `runtime/python_call.py` describes.
class Library {
 public:
  explicit Library(PyObject* fields)
      : type(PyTuple_GetItem(fields, 0)),
        exchange(*static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(PyTuple_GetItem(fields, 1), "dlpack_exchange_api"))),
        empty_strided(PyTuple_GetItem(fields, 2)),
        dtypes(PyTuple_GetItem(fields, 3)) {}

  // Converts a number, an array of this library, or a NumPy constant, whose capsule then takes the argument's place.
  bool read(const Parameter& parameter, Reference& argument, TVMFFIAny& value, DLTensor& tensor) const {
    const Reference kind = {PyObject_Type(argument.object)};
    if (kind.object == &PyFloat_Type) {
      value = {kTVMFFIFloat}, value.v_float64 = PyFloat_AsDouble(argument.object);
      return true;
    }
    if (int overflow; kind.object == &PyLong_Type || kind.object == &PyBool_Type) {
      value = {kTVMFFIInt}, value.v_int64 = PyLong_AsLongAndOverflow(argument.object, &overflow);
      return !overflow;
    }
    value = {kTVMFFIDLTensorPtr}, value.v_ptr = &tensor;
    if (kind.object == type) return !exchange.dltensor_from_py_object_no_sync(argument.object, &tensor);
    if (parameter.kind != kConstant) return false;
    const Reference array = {argument.object};
    argument.object = PyObject_CallMethod(array.object, "__dlpack__", nullptr);
    return argument.object && (value.v_ptr = PyCapsule_GetPointer(argument.object, "dltensor"));
  }

  // A new compact array for parameter `i`, where the scratch memory is the last. It is null after an error.
  PyObject* allocate(int i, int rank, const Size* shape, DLTensor& tensor) const {
    const Reference sizes = {PyTuple_New(rank)}, strides = {PyTuple_New(rank)};
    if (!sizes.object || !strides.object) return nullptr;
    for (long axis = rank - 1, stride = 1; axis >= 0; stride *= shape[axis] ?: 1, --axis) {
      PyTuple_SetItem(sizes.object, axis, PyLong_FromLong(shape[axis]));
      PyTuple_SetItem(strides.object, axis, PyLong_FromLong(stride));
    }
    PyObject* dtype = PyTuple_GetItem(dtypes, i - kArguments);
    PyObject* array = PyObject_CallFunctionObjArgs(empty_strided, sizes.object, strides.object, dtype, nullptr);
    return array && exchange.dltensor_from_py_object_no_sync(array, &tensor) ? Py_DecRef(array), nullptr : array;
  }

  bool find_stream(DLDevice place, void*& stream) const {
    return place.device_type == kDLCPU || !exchange.current_work_stream(place.device_type, place.device_id, &stream);
  }

 private:
  PyObject* const type;
  const DLPackExchangeAPI& exchange;
  PyObject *const empty_strided, *const dtypes;
};

PyObject* decline() { return PyErr_Clear(), Py_BuildValue(""); }

PyObject* python_call(PyObject* fields, PyObject* const* given, long count) {
  if (count != 2 || PySequence_Size(given[0]) != kArguments) return decline();
  const Library library(fields);
  Reference arguments[kArguments], scratch;
  TVMFFIAny values[kArguments];
  DLTensor tensors[kArguments], made;
  for (int i = 0; i < kArguments; ++i) {
    arguments[i].object = PySequence_GetItem(given[0], i);
    if (!arguments[i].object || !library.read(kParameters[i], arguments[i], values[i], tensors[i])) return decline();
  }
  Call call;
  if (call.admit(values, kArguments) || !call.has_valid_tables()) return decline();

  const bool returns_length = PyLong_AsLong(given[1]);
  Reference results = {PyList_New(kCount - kArguments)};
  if (!results.object) return nullptr;
  for (int i = kArguments; i < kCount - returns_length; ++i) {
    PyObject* result = library.allocate(i, kParameters[i].rank, call.shape(i), made);
    if (!result) return nullptr;
    PyList_SetItem(results.object, i - kArguments, result);
    call.set_result(i, made);
  }
  if (returns_length) call.return_length();
  const Size words = call.scratch_words();
  if (words && !(scratch.object = library.allocate(kCount, 1, &words, made))) return nullptr;
  void* stream = nullptr;
  if (!library.find_stream(call.device(), stream)) return nullptr;

  Borrowed nothing;
  int64_t length = 0;
  void* thread = PyEval_SaveThread();
  const int status = call.run(stream, words ? first_element(made) : nullptr, nothing, length);
  PyEval_RestoreThread(thread);
  if (status) return PyBool_FromLong(false);
  if (returns_length) PyList_SetItem(results.object, kCount - kArguments - 1, PyLong_FromLong(int32_t(length)));
  PyObject* list = results.object;
  return results.object = nullptr, list;
}
}  // namespace

extern "C" TVM_FFI_DLL_EXPORT PyObject* tvm_vision_module_bind(PyObject* library) {
  constexpr int kFastCall = 0x80;
  static PyMethodDef definition = {"call", reinterpret_cast<void*>(python_call), kFastCall};
  return PyCFunction_NewEx(&definition, library, nullptr);
}
