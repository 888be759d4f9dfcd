/* A stand-in for onnxruntime's header, which its wheels lack. It declares only what examples/onnxruntime uses. */
#include <stddef.h>
#include <stdint.h>

#define ORT_API_VERSION 17
#define SKIP(start, stop) void* unused_##start[stop - start]

typedef struct OrtStatus OrtStatus;
typedef struct OrtEnv OrtEnv;
typedef struct OrtSession OrtSession;
typedef struct OrtSessionOptions OrtSessionOptions;
typedef struct OrtValue OrtValue;
typedef struct OrtMemoryInfo OrtMemoryInfo;
typedef struct OrtTensorTypeAndShapeInfo OrtTensorTypeAndShapeInfo;
typedef struct OrtCUDAProviderOptionsV2 OrtCUDAProviderOptionsV2;
typedef enum { ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT = 1 } ONNXTensorElementDataType;
enum { OrtDeviceAllocator = 0, OrtMemTypeDefault = 0, ORT_LOGGING_LEVEL_WARNING = 2 };

typedef struct {
  SKIP(0, 2);
  const char* (*GetErrorMessage)(const OrtStatus*);
  OrtStatus* (*CreateEnv)(int level, const char* name, OrtEnv**);
  SKIP(4, 6);
  OrtStatus* (*DisableTelemetryEvents)(const OrtEnv*);
  OrtStatus* (*CreateSession)(const OrtEnv*, const char* path, const OrtSessionOptions*, OrtSession**);
  SKIP(8, 9);
  OrtStatus* (*Run)(OrtSession*, const void* options, const char* const* input_names, const OrtValue* const* inputs,
                    size_t, const char* const* output_names, size_t, OrtValue** outputs);
  OrtStatus* (*CreateSessionOptions)(OrtSessionOptions**);
  SKIP(11, 49);
  OrtStatus* (*CreateTensorWithDataAsOrtValue)(const OrtMemoryInfo*, void* data, size_t bytes, const int64_t* shape,
                                               size_t rank, ONNXTensorElementDataType, OrtValue**);
  SKIP(50, 51);
  OrtStatus* (*GetTensorMutableData)(OrtValue*, void**);
  SKIP(52, 62);
  OrtStatus* (*GetDimensions)(const OrtTensorTypeAndShapeInfo*, int64_t*, size_t);
  SKIP(63, 65);
  OrtStatus* (*GetTensorTypeAndShape)(const OrtValue*, OrtTensorTypeAndShapeInfo**);
  SKIP(66, 69);
  OrtStatus* (*CreateCpuMemoryInfo)(int allocator, int memory_type, OrtMemoryInfo**);
  SKIP(70, 92);
  void (*ReleaseEnv)(OrtEnv*);
  SKIP(93, 94);
  void (*ReleaseMemoryInfo)(OrtMemoryInfo*);
  void (*ReleaseSession)(OrtSession*);
  void (*ReleaseValue)(OrtValue*);
  SKIP(97, 99);
  void (*ReleaseTensorTypeAndShapeInfo)(OrtTensorTypeAndShapeInfo*);
  void (*ReleaseSessionOptions)(OrtSessionOptions*);
  SKIP(101, 204);
  OrtStatus* (*SessionOptionsAppendExecutionProvider_CUDA_V2)(OrtSessionOptions*, const OrtCUDAProviderOptionsV2*);
  OrtStatus* (*CreateCUDAProviderOptions)(OrtCUDAProviderOptionsV2**);
  SKIP(206, 208);
  void (*ReleaseCUDAProviderOptions)(OrtCUDAProviderOptionsV2*);
  SKIP(209, 228);
  OrtStatus* (*RegisterCustomOpsLibrary_V2)(OrtSessionOptions*, const char* path);
} OrtApi;

typedef struct {
  const OrtApi* (*GetApi)(uint32_t version);
} OrtApiBase;

const OrtApiBase* OrtGetApiBase(void);
