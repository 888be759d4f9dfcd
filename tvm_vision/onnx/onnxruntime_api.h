// The few parts of onnxruntime's C API that the adapter uses, so that building it needs none of onnxruntime's files.
//
// That API is one table of function pointers, to which releases only append. Each function is named by its position.
#pragma once
#include <stddef.h>
#include <stdint.h>

namespace ort {
struct Status;  // A null pointer is success.
struct Value;
struct ShapeInfo;
struct MemoryInfo;
struct Context;
struct Domain;
struct SessionOptions;

constexpr uint32_t kApiVersion = 17;  // onnxruntime 1.17
enum ErrorCode { kFail = 1, kInvalidArgument = 2 };
enum MemoryType { kHostMemory = -2, kDeviceMemory = 0 };
enum Presence { kRequired = 0 };
using ElementType = int;  // As in ONNX's TensorProto.

struct ApiBase { void* const* (*get_api)(uint32_t version); };

// The fields of a custom operator up to version 16, which is all that onnxruntime reads of one with that version.
struct CustomOp {
  using Self = const CustomOp*;
  uint32_t version = 16;
  void* create_kernel_without_status = nullptr;
  const char* (*name)(Self);
  const char* (*provider)(Self);
  ElementType (*input_type)(Self, size_t);
  size_t (*input_count)(Self);
  ElementType (*output_type)(Self, size_t);
  size_t (*output_count)(Self);
  void* compute_without_status = nullptr;
  void (*destroy_kernel)(void* kernel);
  Presence (*input_presence)(Self, size_t);
  Presence (*output_presence)(Self, size_t);
  MemoryType (*input_memory)(Self, size_t);
  void* variadic_properties[4] = {};
  Status* (*create_kernel)(Self, const void* api, const void* info, void** kernel);
  Status* (*compute)(void* kernel, Context*);
};

static void* const* table;

template <int kPosition, class Type> struct Function;
template <int kPosition, class Result, class... Parameters> struct Function<kPosition, Result(Parameters...)> {
  Result operator()(Parameters... arguments) const {
    return reinterpret_cast<Result (*)(Parameters...)>(table[kPosition])(arguments...);
  }
};

constexpr Function<0, Status*(ErrorCode, const char*)> CreateStatus;
constexpr Function<26, Status*(const char*, Domain**)> CreateCustomOpDomain;
constexpr Function<27, Status*(Domain*, const CustomOp*)> CustomOpDomain_Add;
constexpr Function<28, Status*(SessionOptions*, Domain*)> AddCustomOpDomain;
constexpr Function<51, Status*(const Value*, void**)> GetTensorMutableData;
constexpr Function<61, Status*(const ShapeInfo*, size_t*)> GetDimensionsCount;
constexpr Function<62, Status*(const ShapeInfo*, int64_t*, size_t)> GetDimensions;
constexpr Function<64, Status*(const ShapeInfo*, size_t*)> GetTensorShapeElementCount;
constexpr Function<65, Status*(const Value*, ShapeInfo**)> GetTensorTypeAndShape;
constexpr Function<72, Status*(const MemoryInfo*, int*)> MemoryInfoGetId;
constexpr Function<90, Status*(const Context*, size_t, const Value**)> KernelContext_GetInput;
constexpr Function<91, Status*(Context*, size_t, const int64_t*, size_t, Value**)> KernelContext_GetOutput;
constexpr Function<99, void(ShapeInfo*)> ReleaseTensorTypeAndShapeInfo;
constexpr Function<130, Status*(SessionOptions*, const char*, const char*)> AddSessionConfigEntry;
constexpr Function<193, Status*(const Context*, void**)> KernelContext_GetGPUComputeStream;
constexpr Function<194, Status*(const Value*, const MemoryInfo**)> GetTensorMemoryInfo;
constexpr Function<237, Status*(const SessionOptions*, const char*, int*)> HasSessionConfigEntry;
constexpr Function<274, Status*(const Context*, void (*)(void*, size_t), size_t, size_t, void*)>
    KernelContext_ParallelFor;
}  // namespace ort

#define RETURN_IF_ERROR(call) \
  if (ort::Status* error = (call)) return error
