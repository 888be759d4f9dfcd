// Just enough of CUDA for g++ to compile TVM's generated source. `threads.cc` runs the threads.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

namespace emulator {
struct Thread { dim3 thread, block; unsigned char* shared; };
extern __thread Thread* current __attribute__((tls_model("initial-exec")));
// Returns 0, or a description of what went wrong.
const char* launch(unsigned blocks, unsigned threads, size_t shared_bytes, void (*body)(void*), void* closure);
int barrier(int vote);
// Waits for the warp, and returns the 32 values that its lanes gave.
const uint64_t* exchange(uint64_t value);

template <class T> T from_lane(T value, unsigned lane) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  memcpy(&value, exchange(bits) + lane % 32, sizeof value);
  return value;
}
inline unsigned lane() { return current->thread.x % 32; }
}  // namespace emulator

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define threadIdx emulator::current->thread
#define blockIdx emulator::current->block
#define CUDART_INF_F INFINITY
#define CUDART_INF ((double)INFINITY)
typedef unsigned char uchar;
typedef _Float16 half;
struct nv_bfloat16 {
  uint16_t bits;
  nv_bfloat16() = default;
  nv_bfloat16(float value) {
    uint32_t wide;
    memcpy(&wide, &value, 4);
    bits = isnan(value) ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const {
    uint32_t wide = (uint32_t)bits << 16;
    float value;
    memcpy(&value, &wide, 4);
    return value;
  }
};

inline void __syncthreads() { emulator::barrier(0); }
inline int __syncthreads_or(int vote) { return emulator::barrier(vote); }
inline void __syncwarp() { emulator::exchange(0); }
inline unsigned __ballot_sync(unsigned, int vote) {
  const uint64_t* votes = emulator::exchange(vote != 0);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= votes[lane] << lane;
  return bits;
}
template <class T> T __shfl_sync(unsigned, T value, int lane) { return emulator::from_lane(value, lane); }
template <class T> T __shfl_xor_sync(unsigned, T value, int mask) { return emulator::from_lane(value, emulator::lane() ^ mask); }
template <class T> T __shfl_up_sync(unsigned, T value, unsigned distance) {
  return emulator::from_lane(value, emulator::lane() - (emulator::lane() >= distance ? distance : 0));
}
template <class T> void __stcs(T* target, T value) { *target = value; }
template <class T> T atomicAdd(T* target, T value) { T old = *target; *target = old + value; return old; }
template <class T> T atomicOr(T* target, T value) { T old = *target; *target = old | value; return old; }

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __clzll(uint64_t bits) { return bits ? __builtin_clzll(bits) : 64; }
#define __expf expf
#define __fsqrt_rn sqrtf
#define __dsqrt_rn sqrt
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fdividef(float a, float b) { return a / b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double __ddiv_rn(double a, double b) { return a / b; }
// As on the GPU, a NaN loses to a number.
template <class A, class B> auto min(A a, B b) { return a < b || b != b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b || b != b ? a : b; }

// The host side.
typedef const char* cudaError_t;
typedef void* cudaStream_t;
constexpr cudaError_t cudaSuccess = nullptr, cudaErrorCudartUnloading = "unloading";
constexpr int cudaFuncAttributeMaxDynamicSharedMemorySize = 0;
struct cudaLaunchConfig_t { dim3 gridDim, blockDim; size_t dynamicSmemBytes; cudaStream_t stream; };
namespace tvm::ffi { struct CUDADeviceGuard { CUDADeviceGuard(int) {} }; }
#define TVM_FFI_SAFE_CALL_BEGIN()
#define TVM_FFI_SAFE_CALL_END()

inline const char* cudaGetErrorString(cudaError_t error) { return error; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { *device = 0; return cudaSuccess; }
template <class Kernel> cudaError_t cudaFuncSetAttribute(Kernel, int, int64_t bytes) {
  return bytes <= SHARED_BYTES ? cudaSuccess : "more shared memory than this architecture has";
}
template <class... Parameters>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...), Parameters... arguments) {
  auto body = [&] { kernel(arguments...); };
  auto run = [](void* closure) { (*(decltype(body)*)closure)(); };
  return emulator::launch(config->gridDim.x, config->blockDim.x, config->dynamicSmemBytes, run, &body);
}
