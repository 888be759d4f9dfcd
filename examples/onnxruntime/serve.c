/* Runs a model that `tvm-vision compile --onnx` wrote, and prints the boxes that it selects.
 * The model has the inputs "boxes" [1, 3, 4] and "scores" [1, 1, 3], and NonMaxSuppression's output "selected".
 *
 *   cc serve.c -I$ONNXRUNTIME/include -L$ONNXRUNTIME/lib -lonnxruntime -o serve
 *   ./serve served/model.onnx served/libtvm_vision_onnxruntime.so [cuda]
 */
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>

static const OrtApi* ort;

static void check(OrtStatus* status) {
  if (!status) return;
  fprintf(stderr, "serve: %s\n", ort->GetErrorMessage(status));
  exit(1);
}

static OrtSession* open_session(OrtEnv* env, const char* model, const char* library, int use_cuda) {
  OrtSessionOptions* options;
  OrtSession* session;
  check(ort->CreateSessionOptions(&options));
  if (use_cuda) {
    OrtCUDAProviderOptionsV2* cuda;
    check(ort->CreateCUDAProviderOptions(&cuda));
    check(ort->SessionOptionsAppendExecutionProvider_CUDA_V2(options, cuda));
    ort->ReleaseCUDAProviderOptions(cuda);
  }
  check(ort->RegisterCustomOpsLibrary_V2(options, library)); /* The only line that is about tvm_vision. */
  check(ort->CreateSession(env, model, options, &session));
  ort->ReleaseSessionOptions(options);
  return session;
}

static OrtValue* tensor(float* data, size_t bytes, const int64_t shape[3]) {
  OrtMemoryInfo* memory;
  OrtValue* value;
  check(ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory));
  const ONNXTensorElementDataType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
  check(ort->CreateTensorWithDataAsOrtValue(memory, data, bytes, shape, 3, type, &value));
  ort->ReleaseMemoryInfo(memory);
  return value;
}

static void print_boxes(OrtValue* selected) {
  OrtTensorTypeAndShapeInfo* info;
  int64_t shape[2];
  void* data;
  check(ort->GetTensorTypeAndShape(selected, &info));
  check(ort->GetDimensions(info, shape, 2));
  ort->ReleaseTensorTypeAndShapeInfo(info);
  check(ort->GetTensorMutableData(selected, &data));
  for (int64_t row = 0; row < shape[0]; ++row) printf("kept box %d\n", (int)((int64_t*)data)[row * 3 + 2]);
}

int main(int count, char** arguments) {
  if (count < 3) return fputs("usage: serve MODEL LIBRARY [cuda]\n", stderr), 2;
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  OrtEnv* env;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "serve", &env));
  check(ort->DisableTelemetryEvents(env));
  OrtSession* session = open_session(env, arguments[1], arguments[2], count > 3);

  float boxes[] = {0, 0, 10, 10, 1, 0, 11, 10, 50, 50, 60, 60}, scores[] = {0.8f, 0.9f, 0.7f};
  const int64_t box_shape[] = {1, 3, 4}, score_shape[] = {1, 1, 3};
  const char *input_names[] = {"boxes", "scores"}, *output_name = "selected";
  OrtValue* inputs[] = {tensor(boxes, sizeof boxes, box_shape), tensor(scores, sizeof scores, score_shape)};
  OrtValue* selected = NULL;
  check(ort->Run(session, NULL, input_names, (const OrtValue* const*)inputs, 2, &output_name, 1, &selected));
  print_boxes(selected);

  ort->ReleaseValue(selected);
  ort->ReleaseValue(inputs[0]);
  ort->ReleaseValue(inputs[1]);
  ort->ReleaseSession(session);
  ort->ReleaseEnv(env);
  return 0;
}
