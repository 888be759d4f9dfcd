// What TVM's host code expects of the CUDA runtime, on the driver alone.
#pragma once
#include <math.h>

#include "gpu.h"

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
struct half;
struct nv_bfloat16;

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
typedef void* cudaStream_t;
struct cudaLaunchConfig_t { dim3 gridDim, blockDim; size_t dynamicSmemBytes; cudaStream_t stream; };

// Programmatic dependent launch: a call's next kernel may start early, since each begins by waiting for the last.
inline bool launches_overlap(const Driver& driver) {
#ifdef KERNELS_WAIT
  constexpr int kFirstToCaptureThem = 12030;
  static const int version = [&](int number) { return driver.version(&number), number; }(0);
  return version >= kFirstToCaptureThem;
#else
  return false;
#endif
}

// A kernel's machine code, which is loaded when it is first launched.
struct Code {
  const char* name;
  const void* image;
  Driver::Handle kernel;
  size_t shared_bound[device::kMostDevices];  // One more than it may use on each device: 0 until it is loaded.

  int launch(const cudaLaunchConfig_t& config, void** arguments) {
    device::Scope& scope = *device::Scope::current;
    if (scope.status) return scope.status;
    const auto &grid = config.gridDim, &block = config.blockDim;
    bool is_ready = config.dynamicSmemBytes < __atomic_load_n(&shared_bound[scope.index], __ATOMIC_ACQUIRE);
    int error = is_ready ? 0 : prepare(scope, config.dynamicSmemBytes);
    alignas(8) static constexpr Driver::LaunchAttribute kOverlap = {Driver::kProgrammaticSerialization, 0, {1}};
    const bool overlaps = scope.has_launched && launches_overlap(scope.driver);
    const Driver::LaunchConfig launch = {
        {grid.x, grid.y, grid.z}, {block.x, block.y, block.z}, unsigned(config.dynamicSmemBytes), scope.stream,
        &kOverlap, overlaps};
    scope.has_launched = true;
    return scope.driver.check(error ?: scope.driver.launch(&launch, kernel, arguments, nullptr));
  }

  int prepare(const device::Scope& scope, int shared_bytes) {
    device::Setup setup;
    const Driver& driver = scope.driver;
    if (Driver::Handle library; !kernel) {
      int error = driver.load_library(&library, image, nullptr, nullptr, 0, nullptr, nullptr, 0);
      if (error || (error = driver.find_kernel(&kernel, library, name))) return error;
    }
    if (shared_bytes < shared_bound[scope.index]) return 0;
    int error = driver.set_attribute(Driver::kDynamicSharedBytes, shared_bytes, kernel, scope.index);
    if (!error) __atomic_store_n(&shared_bound[scope.index], shared_bytes + 1, __ATOMIC_RELEASE);
    return error;
  }
};

template <class Function> struct Kernel;
template <class... Parameters> struct Kernel<void(Parameters...)> : Code {
  template <class... Arguments> int operator()(const cudaLaunchConfig_t* config, Arguments... arguments) {
    return launch_with(config, (Parameters)arguments...);
  }

  int launch_with(const cudaLaunchConfig_t* config, Parameters... arguments) {
    void* addresses[] = {&arguments...};
    return launch(*config, addresses);
  }
};

// Declares a kernel. The compiler links in its machine code as NAME_image.
#define KERNEL(name, ...)                 \
  extern "C" const char name##_image[]; \
  static Kernel<void(__VA_ARGS__)> name = {{#name, name##_image}}

namespace tvm::ffi {
// Called by itself, `main` takes tvm-ffi's current stream.
struct CUDADeviceGuard : device::Scope {
  CUDADeviceGuard(int index) : Scope(index, current ? current->stream : current_ffi_stream(device::kType, index)) {}
};
}  // namespace tvm::ffi

// A `Code` does all of this by itself.
#define cudaGetDevice(index) 0
#define cudaGetLastError()
#define cudaFuncSetAttribute(...) 0
#define TVMFFIEnvGetStream(...) nullptr

#define TVM_DLL TVM_FFI_DLL_EXPORT
#define TVM_FFI_SAFE_CALL_BEGIN()
#define TVM_FFI_SAFE_CALL_END()
#define tvm_cuda_host_launch(kernel, ...) kernel(__VA_ARGS__)
inline int tvm_cuda_host_check(int status, bool = false) { return status; }
