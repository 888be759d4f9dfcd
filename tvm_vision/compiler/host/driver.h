// The few calls of the CUDA driver that a module makes. It needs no other part of CUDA, to build or to run.
#pragma once
#include <dlfcn.h>

#include "ffi.h"

#ifndef DRIVER_LIBRARY
#define DRIVER_LIBRARY "libcuda.so.1"
#endif

struct Driver {
  typedef void* Handle;
  enum { kDynamicSharedBytes = 8, kPortableAndMapped = 3, kCaptureRelaxed = 2, kProgrammaticSerialization = 6 };
  enum { kCapabilityMajor = 75, kCapabilityMinor = 76, kMostSharedBytes = 97 };

  struct LaunchAttribute { int id, padding, value[16]; };
  struct LaunchConfig {
    unsigned grid[3], block[3], shared_bytes;
    Handle stream;
    const LaunchAttribute* attributes;
    unsigned attribute_count;
  };

  static const Driver& get() {
    static const Driver driver;
    return driver;
  }

  // Turns the status of one of the calls below into that of a tvm-ffi function.
  int check(int status) const {
    const char* message = "unknown error";
    if (status) error_string(status, &message);
    return status ? fail("CUDAError", "the CUDA driver reports: %s (%d)", message, status) : 0;
  }

  void* library = dlopen(DRIVER_LIBRARY, RTLD_NOW);
#define CALL(field, symbol, ...) \
  int (*field)(__VA_ARGS__) = library ? reinterpret_cast<int (*)(__VA_ARGS__)>(dlsym(library, symbol)) : nullptr
  CALL(initialize, "cuInit", unsigned);
  CALL(error_string, "cuGetErrorString", int, const char**);
  CALL(version, "cuDriverGetVersion", int*);
  CALL(find_device, "cuDeviceGet", int*, int);
  CALL(attribute, "cuDeviceGetAttribute", int*, int, int);
  CALL(current_device, "cuCtxGetDevice", int*);
  CALL(primary_context, "cuDevicePrimaryCtxRetain", Handle*, int);
  CALL(push_context, "cuCtxPushCurrent_v2", Handle);
  CALL(pop_context, "cuCtxPopCurrent_v2", Handle*);
  CALL(load_library, "cuLibraryLoadData", Handle*, const void*, void*, void*, unsigned, void*, void*, unsigned);
  CALL(find_kernel, "cuLibraryGetKernel", Handle*, Handle, const char*);
  CALL(set_attribute, "cuKernelSetAttribute", int, int, Handle, int);
  CALL(launch, "cuLaunchKernelEx", const LaunchConfig*, Handle, void**, void**);
  CALL(copy_in, "cuMemcpyHtoDAsync_v2", void*, const void*, size_t, Handle);
  CALL(fill, "cuMemsetD32Async", void*, unsigned, size_t, Handle);
  CALL(allocate_pinned, "cuMemHostAlloc", void**, size_t, unsigned);
  CALL(synchronize, "cuStreamSynchronize", Handle);
  CALL(capture_info, "cuStreamGetCaptureInfo_v2", Handle, int*, void*, Handle*, void*, void*);
  CALL(exchange_capture_mode, "cuThreadExchangeStreamCaptureMode", int*);
  CALL(create_object, "cuUserObjectCreate", Handle*, void*, void (*)(void*), unsigned, unsigned);
  CALL(give_to_graph, "cuGraphRetainUserObject", Handle, Handle, unsigned, unsigned);
#undef CALL
};
