// The body of libtvm_vision_onnxruntime.so: it registers operators with onnxruntime, as custom operators.
// The generated code adds the modules, an Entry for each variant, and `RegisterCustomOps`.
#pragma once
#include "node.h"

namespace {
// An operator on one execution provider.
struct Kernel : ort::CustomOp {
  Kernel(const Operator& op, bool is_on_gpu) : op(op), is_on_gpu(is_on_gpu) {
    name = [](Self self) { return of(self).op.name; };
    provider = [](Self self) { return of(self).is_on_gpu ? "CUDAExecutionProvider" : "CPUExecutionProvider"; };
    input_count = [](Self self) { return size_t(of(self).op.inputs().argument_count); };
    input_type = [](Self self, size_t i) { return element_type(of(self).input(i)); };
    input_memory = [](Self self, size_t i) {
      return of(self).input(i).is_scalar() ? ort::kHostMemory : ort::kDeviceMemory;
    };
    output_count = [](Self self) { return size_t(of(self).op.output_count()); };
    output_type = [](Self self, size_t i) {
      const Signature& signature = of(self).op.last->signature;
      const bool is_result = i < of(self).op.result_count();
      return is_result ? element_type(signature.parameters[signature.argument_count + i]) : kInt64;
    };
    input_presence = output_presence = [](Self, size_t) { return ort::kRequired; };
    create_kernel = [](Self self, const void*, const void*, void** kernel) -> ort::Status* {
      *kernel = const_cast<Kernel*>(&of(self));
      return nullptr;
    };
    compute = [](void* kernel, ort::Context* context) {
      const Kernel& self = *static_cast<Kernel*>(kernel);
      return Node(self.op, context).run(self.is_on_gpu);
    };
    destroy_kernel = [](void*) {};
  }

  const Operator& op;
  const bool is_on_gpu;

 private:
  static constexpr ort::ElementType kInt64 = 7, kBool = 9, kBfloat16 = 16;

  static const Kernel& of(Self self) { return *static_cast<const Kernel*>(self); }
  const Parameter& input(size_t i) const { return op.inputs().parameters[i]; }

  static ort::ElementType element_type(const Parameter& parameter) {
    // By DLPack's code (signed, unsigned, float), then for 8, 16, 32 and 64 bits.
    constexpr ort::ElementType kNumbers[3][4] = {{3, 5, 6, 7}, {2, 4, 12, 13}, {0, 10, 1, 11}};
    if (parameter.kind == kInteger) return kInt64;
    if (parameter.dtype.code == kDLBool) return kBool;
    if (parameter.dtype.code == kDLBfloat) return kBfloat16;
    return kNumbers[parameter.dtype.code][__builtin_ctz(parameter.dtype.bits / 8)];
  }
};

struct Library {
  const char* domain_name;
  const Operator* operators;  // The last has a null name.
  bool has_cpu_code, has_gpu_code;
  ort::Domain* domain;  // Sessions refer to it and to its kernels, so both last as long as the process.

  ort::Status* register_with(ort::SessionOptions* options, const ort::ApiBase* base) {
    if (!(ort::table = base->get_api(ort::kApiVersion))) {
      ort::table = base->get_api(1);
      return ort::CreateStatus(ort::kFail, "tvm_vision's operators need onnxruntime 1.17 or later");
    }
    // Options may serve several sessions, and onnxruntime refuses a domain that they list twice.
    int is_registered;
    RETURN_IF_ERROR(ort::HasSessionConfigEntry(options, domain_name, &is_registered));
    if (is_registered) return nullptr;
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&mutex);
    ort::Status* error = domain ? nullptr : create_domain();
    pthread_mutex_unlock(&mutex);
    return error ?: ort::AddCustomOpDomain(options, domain) ?: ort::AddSessionConfigEntry(options, domain_name, "1");
  }

  ort::Status* create_domain() {
    ort::Domain* created;
    RETURN_IF_ERROR(ort::CreateCustomOpDomain(domain_name, &created));
    for (const Operator* op = operators; op->name; ++op) {
      if (has_cpu_code) RETURN_IF_ERROR(ort::CustomOpDomain_Add(created, new Kernel(*op, false)));
      if (has_gpu_code) RETURN_IF_ERROR(ort::CustomOpDomain_Add(created, new Kernel(*op, true)));
    }
    domain = created;
    return nullptr;
  }
};
}  // namespace
