// Running one node: the same code serves every operator, from its signature.
//
// A node's inputs are the arguments of its first pass, scalars as tensors of one element in host memory. Its outputs
// are the results of its last pass, and then a workspace for each pass. As outputs, the workspaces come from
// onnxruntime's allocator in stream order, so a run keeps no state and a CUDA graph can capture it.
#pragma once
#include "modules.h"

namespace {
constexpr int64_t kWorkspaceAlignment = 256;

// Most operators have one pass. With a `counting` pass, the host waits for that one's last result, and the `last` pass
// takes all its results as arguments. That is how a result gets a length that depends on the data.
struct Operator {
  const char* name;
  Entry *counting, *last;

  const Signature& inputs() const { return (counting ?: last)->signature; }
  int result_count() const { return last->signature.parameter_count - last->signature.argument_count; }
  int output_count() const { return result_count() + (counting ? 2 : 1); }
};

ort::Status* as_error(Status status) {
  if (!status.code) return nullptr;
  return ort::CreateStatus(status.code == TVM_VISION_BAD_ARGUMENT ? ort::kInvalidArgument : ort::kFail, status.message);
}

// The arguments and results of one pass.
struct Pass {
  Entry* entry;
  Value values[kMostParameters];
  int64_t shapes[kMostParameters][kMostAxes];
  Plan plan;

  ort::Status* make_plan(int device) {
    const Signature& signature = entry->signature;
    Planner planner;
    RETURN_IF_ERROR(as_error(entry->planner_for(device, planner)));
    const bool is_valid = signature.plan_values(planner, values, signature.argument_count, plan) &&
                          signature.check_reals(values, plan);
    RETURN_IF_ERROR(as_error(status_of(is_valid, plan)));
    for (int i = signature.argument_count; i < signature.parameter_count; ++i) {
      for (int axis = 0; axis < signature.parameters[i].rank; ++axis) shapes[i][axis] = plan.shapes[i][axis];
      values[i].shape = shapes[i];
    }
    return nullptr;
  }

  int64_t padded_bytes(int i) {
    const Parameter& parameter = entry->signature.parameters[i];
    const int64_t bytes = bytes_of({nullptr, {}, parameter.rank, parameter.dtype, shapes[i]});
    return (bytes + kWorkspaceAlignment - 1) / kWorkspaceAlignment * kWorkspaceAlignment;
  }
};

class Node {
 public:
  Node(const Operator& op, ort::Context* context) : op(op), context(context) {}

  ort::Status* run(bool is_on_gpu) {
    running_context = context;
    if (is_on_gpu) RETURN_IF_ERROR(find_device());
    Pass counting, last;
    counting.entry = op.counting;
    last.entry = op.last;
    RETURN_IF_ERROR(read_inputs(op.counting ? counting : last));
    if (op.counting) RETURN_IF_ERROR(run_counting(counting, last));
    return run_last(last);
  }

 private:
  // The first argument of every operator is a tensor on the device.
  ort::Status* find_device() {
    const ort::Value* first;
    const ort::MemoryInfo* memory;
    RETURN_IF_ERROR(ort::KernelContext_GetInput(context, 0, &first));
    RETURN_IF_ERROR(ort::GetTensorMemoryInfo(first, &memory));
    RETURN_IF_ERROR(ort::MemoryInfoGetId(memory, &device));
    return ort::KernelContext_GetGPUComputeStream(context, &stream);
  }

  ort::Status* read_inputs(Pass& pass) const {
    for (int i = 0; i < op.inputs().argument_count; ++i) {
      const ort::Value* input;
      ort::ShapeInfo* info;
      RETURN_IF_ERROR(ort::KernelContext_GetInput(context, i, &input));
      RETURN_IF_ERROR(ort::GetTensorMutableData(input, &pass.values[i].data));
      RETURN_IF_ERROR(ort::GetTensorTypeAndShape(input, &info));
      const Parameter& parameter = op.inputs().parameters[i];
      ort::Status* error = parameter.is_scalar() ? read_number(parameter, info, pass.values[i])
                                                 : read_shape(parameter, info, pass.shapes[i]);
      ort::ReleaseTensorTypeAndShapeInfo(info);
      if (error) return error;
      pass.values[i].shape = pass.shapes[i];
    }
    return nullptr;
  }

  static ort::Status* read_shape(const Parameter& parameter, const ort::ShapeInfo* info, int64_t* shape) {
    size_t rank;
    RETURN_IF_ERROR(ort::GetDimensionsCount(info, &rank));
    if (rank == parameter.rank) return ort::GetDimensions(info, shape, rank);
    return as_error(bad_argument("%s: expected rank %d, got %zu", parameter.name, parameter.rank, rank));
  }

  // ONNX writes "no limit" as the greatest int64, so integers saturate.
  static ort::Status* read_number(const Parameter& parameter, const ort::ShapeInfo* info, Value& value) {
    size_t elements;
    RETURN_IF_ERROR(ort::GetTensorShapeElementCount(info, &elements));
    if (elements != 1) return as_error(bad_argument("%s: expected one number, got %zu", parameter.name, elements));
    if (parameter.kind == kInteger) {
      value.number = max_of(min_of(*static_cast<int64_t*>(value.data), INT32_MAX), INT32_MIN);
    } else {
      value.number = parameter.dtype.bits == 64 ? *static_cast<double*>(value.data) : *static_cast<float*>(value.data);
    }
    return nullptr;
  }

  // Its results lie at the start of its workspace.
  ort::Status* run_counting(Pass& pass, Pass& next) const {
    RETURN_IF_ERROR(pass.make_plan(device));
    const int first = op.inputs().argument_count, count = op.inputs().parameter_count - 1;
    int64_t result_bytes = 0, length;
    for (int i = first; i <= count; ++i) result_bytes += pass.padded_bytes(i);
    char* memory;
    RETURN_IF_ERROR(workspace(1, result_bytes / 8 + pass.plan.used_scratch_words(), memory));
    for (int i = first; i <= count; memory += pass.padded_bytes(i++)) {
      pass.values[i].data = memory;
      next.values[i - first] = pass.values[i];
    }
    RETURN_IF_ERROR(as_error(pass.entry->launch(device, pass.plan, pass.values, memory, stream, &length)));
    next.values[count - first].number = length;
    return nullptr;
  }

  ort::Status* run_last(Pass& pass) const {
    RETURN_IF_ERROR(pass.make_plan(device));
    const Signature& signature = pass.entry->signature;
    for (int output = 0, i = signature.argument_count; i < signature.parameter_count; ++output, ++i)
      RETURN_IF_ERROR(allocate(output, pass.shapes[i], signature.parameters[i].rank, pass.values[i].data));
    char* scratch;
    RETURN_IF_ERROR(workspace(0, pass.plan.used_scratch_words(), scratch));
    return as_error(pass.entry->launch(device, pass.plan, pass.values, scratch, stream));
  }

  ort::Status* workspace(int number, int64_t words, char*& memory) const {
    void* data = nullptr;
    ort::Status* error = allocate(op.result_count() + number, &words, 1, data);
    memory = static_cast<char*>(data);
    return error;
  }

  ort::Status* allocate(int output, const int64_t* shape, int rank, void*& data) const {
    ort::Value* value;
    RETURN_IF_ERROR(ort::KernelContext_GetOutput(context, output, shape, rank, &value));
    return ort::GetTensorMutableData(value, &data);
  }

  const Operator& op;
  ort::Context* const context;
  int device = TVM_VISION_CPU;
  void* stream = nullptr;
};
}  // namespace
