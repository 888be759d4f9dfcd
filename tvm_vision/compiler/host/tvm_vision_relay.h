// Lets TVM 0.19's runtime run Relay graphs that hold tvm_vision's operators, with no Python.
//
//   if (tvm_vision::register_operators("ops")) puts(TVMGetLastError());
//
// Call it once for each folder that a graph was built with, before the graph runs. It uses only TVM's C interface.
#pragma once
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <tvm/runtime/c_runtime_api.h>

#include "tvm_vision.h"

namespace tvm_vision {
namespace detail {
constexpr int kMaxArguments = 128;

inline int fail(const char* subject, const char* problem) {
  char message[2 * PATH_MAX];
  snprintf(message, sizeof message, "tvm_vision: %s: %s", subject, problem);
  TVMAPISetLastError(message);
  return -1;
}

// The stream that `TVMSetStream` gave this thread, which is where Relay's own kernels go.
inline int current_stream(void** stream) {
  static const TVMFunctionHandle getter = [] {
    TVMFunctionHandle found = nullptr;
    TVMFuncGetGlobal("runtime.get_cuda_stream", &found);
    return found;
  }();
  if (!getter) return fail("runtime.get_cuda_stream", "this TVM runtime lacks it: expected TVM 0.19 with CUDA");
  TVMValue result;
  int type;
  if (TVMFuncCall(getter, nullptr, nullptr, 0, &result, &type)) return -1;
  *stream = type == kTVMNullptr ? nullptr : result.v_handle;
  return 0;
}

// The packed function that a graph calls, with an entry's arguments, its results, and Relay's scratch array.
inline int call(TVMValue* given, int* types, int count, TVMRetValueHandle, void* closure) {
  const tvm_vision_entry& entry = *static_cast<const tvm_vision_entry*>(closure);
  const int last = entry.argument_count + entry.result_count;
  if (count != last + 1 || count > kMaxArguments) return fail(entry.name, "the number of arguments is wrong");
  tvm_vision_value values[kMaxArguments];
  for (int i = 0; i < count; ++i) {
    const int rank = i < last ? entry.parameters[i].rank : 1;
    const bool is_tensor = types[i] == kTVMDLTensorHandle || types[i] == kTVMNDArrayHandle;
    const DLTensor* tensor = is_tensor ? static_cast<DLTensor*>(given[i].v_handle) : nullptr;
    if (tensor && tensor->ndim == rank) {
      values[i] = {static_cast<char*>(tensor->data) + tensor->byte_offset, tensor->shape, 0};
    } else if (rank < 0 && (types[i] == kDLInt || types[i] == kDLFloat)) {
      values[i] = {nullptr, nullptr, types[i] == kDLInt ? double(given[i].v_int64) : given[i].v_float64};
    } else {
      return fail(entry.name, "an argument is not of the kind or rank that the manifest lists");
    }
  }
  const DLDevice device = static_cast<DLTensor*>(given[last].v_handle)->device;
  const bool is_cuda = device.device_type == kDLCUDA;
  void* stream = nullptr;
  if (is_cuda && current_stream(&stream)) return -1;
  const tvm_vision_status status = entry.run(is_cuda ? device.device_id : TVM_VISION_CPU, values, values[last].data,
                                             values[last].shape[0] * sizeof(int64_t), stream);
  return status.code == TVM_VISION_OK ? 0 : fail(entry.name, status.message);
}
}  // namespace detail

// Registers each entry of a folder that `tvm-vision compile` wrote. Like TVM's C functions it returns 0, or else -1
// with the reason in `TVMGetLastError()`.
inline int register_operators(const char* folder) {
  char text[PATH_MAX + 32];
  snprintf(text, sizeof text, "%s/libtvm_vision.so", folder);
  void* library = dlopen(text, RTLD_NOW | RTLD_LOCAL);
  void* list = library ? dlsym(library, "tvm_vision_entries") : nullptr;
  if (!list) return detail::fail("cannot load the operators", dlerror());
  for (auto* entry = reinterpret_cast<const tvm_vision_entry* (*)()>(list)(); entry->name; ++entry) {
    snprintf(text, sizeof text, "tvm_vision.%s_%s", entry->name, entry->id);
    TVMFunctionHandle function;
    if (TVMFuncCreateFromCFunc(detail::call, const_cast<tvm_vision_entry*>(entry), nullptr, &function) ||
        TVMFuncRegisterGlobal(text, function, true))
      return -1;
    TVMFuncFree(function);
  }
  return 0;
}
}  // namespace tvm_vision
