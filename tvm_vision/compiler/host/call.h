// The tvm-ffi function `call(stream, scratch, arguments..., results...)`, which is all that a direct call needs.
//
// It checks the arguments, takes scratch memory from their library's allocator, sends constants after them to the
// device, and runs `main`. `stream` may be None for tvm-ffi's current one, and `scratch` for that allocator's. If the
// last result, a single int32, is None, the call synchronizes and returns it as a uint32. It keeps no state.
//
// A negative number says why nothing was run: it is an Outcome, or else the words of scratch to call again with.
#pragma once
#include <math.h>
#include <stdlib.h>
#include <string.h>

extern "C" int __tvm_ffi_main(void* self, void* arguments, int32_t count, void* result);

namespace {
constexpr int kCount = kSignature.parameter_count, kArguments = kSignature.argument_count;
constexpr const Parameter* kParameters = kSignature.parameters;
static_assert(kCount <= kMostParameters && kSignature.symbol_count <= kMostSymbols, "too many arguments");

enum Outcome { kDone = 0, kRefused = -1, kNeedsCompactCopies = -2 };

DLTensor* tensor_in(const TVMFFIAny& value) {
  if (value.type_index == kTVMFFITensor) return TVMFFITensorGetDLTensorPtr(value.v_ptr);
  bool is_pointer = value.type_index == kTVMFFIDLTensorPtr || value.type_index == kTVMFFIOpaquePtr;
  return is_pointer ? static_cast<DLTensor*>(value.v_ptr) : nullptr;
}

char* first_element(const DLTensor& tensor) { return static_cast<char*>(tensor.data) + tensor.byte_offset; }

size_t padded(size_t bytes) { return (bytes + 127) / 128 * 128; }

template <class Real> bool are_finite(const DLTensor& tensor) {
  for (int64_t i = 0, count = elements_of(tensor); i < count; ++i)
    if (!isfinite(static_cast<Real*>(tensor.data)[i])) return false;
  return true;
}

// Scratch memory, which its allocator may hand out again to later work on the same stream.
struct Borrowed {
  void* take(DLDevice device, int64_t words) {
    DLTensor wanted = {nullptr, device, 1, {kDLInt, 64, 1}, &words};
    DLPackManagedTensorAllocator allocate = TVMFFIEnvGetDLPackManagedTensorAllocator();
    if (!allocate || allocate(&wanted, &tensor, nullptr, [](void*, const char*, const char*) {})) tensor = nullptr;
    return tensor ? first_element(tensor->dl_tensor) : nullptr;
  }
  void give_back() {
    if (tensor) tensor->deleter(tensor);
    tensor = nullptr;
  }
  ~Borrowed() { give_back(); }
  DLManagedTensorVersioned* tensor = nullptr;
};

class Call {
 public:
  // Takes in the first `count` parameters: the arguments, and perhaps the results.
  Outcome admit(const TVMFFIAny* given, int count) {
    Value plain[kCount];
    for (int i = 0; i < count; ++i)
      if (!admit_kind(i, given[i], plain[i])) return kRefused;
    if (!kSignature.plan_values(make_plan, plain, count, plan) || !kSignature.check_reals(plain, plan))
      return kRefused;
    Outcome outcome = kDone;
    for (int i = 0; i < count && outcome != kRefused; ++i)
      if (!kParameters[i].is_scalar()) outcome = admit_tensor(i) ?: outcome;
    return outcome;
  }

  bool has_valid_tables() { return check_tables(values, tensors, plan); }

  const char* refusal() const { return plan.refusal; }

  const Size* shape(int i) const { return plan.shapes[i]; }

  // In place of `admit`, for a result that was made compact and of its `shape`.
  void set_result(int i, const DLTensor& tensor) {
    tensors[i] = {first_element(tensor), device(), tensor.ndim, tensor.dtype, tensor.shape};
    point_at(i);
  }

  // The last result, a single int32, is to come from `run`.
  void return_length() {
    static int64_t one = 1;
    set_result(kCount - 1, {&one, device(), 1, {kDLInt, 32, 1}, &one});
    returns_length = true;
  }

  DLDevice device() const { return tensors[0].device; }

  int64_t scratch_words() const { return constant_bytes / 8 + plan.used_scratch_words(); }

  int run(void* stream, void* scratch, Borrowed& borrowed, int64_t& length) {
    device::Scope scope(device().device_id, stream);
    device::Mailbox mailbox;
    if (scope.status || (returns_length && mailbox.open()) || send_constants(static_cast<char*>(scratch))) return -1;
    if (returns_length) tensors[kCount - 1].data = mailbox.address();
    int64_t words = plan.scratch;
    void* rest = words > 1 ? static_cast<char*>(scratch) + constant_bytes : static_cast<void*>(&words);
    tensors[kCount] = {rest, device(), 1, {kDLInt, 64, 1}, &words};
    point_at(kCount);
    TVMFFIAny nothing = {};
    int status = __tvm_ffi_main(nullptr, values, kCount + 1, &nothing);
    borrowed.give_back();  // Before the wait, when the host has nothing else to do.
    if (!status && returns_length) status = mailbox.wait(length);
    length = uint32_t(length);
    return status;
  }

 private:
  bool admit_kind(int i, const TVMFFIAny& value, Value& plain) {
    const Parameter& parameter = kParameters[i];
    values[i] = value;
    bool is_integer = value.type_index == kTVMFFIInt || value.type_index == kTVMFFIBool;
    if (parameter.is_scalar()) {
      plain.number = is_integer ? value.v_int64 : value.v_float64;
      return is_integer || (parameter.kind == kReal && value.type_index == kTVMFFIFloat);
    }
    DLTensor& tensor = tensors[i];
    if (const DLTensor* given = tensor_in(value)) {
      tensor = *given;
    } else if (i == kCount - 1 && value.type_index == kTVMFFINone) {
      return_length();
    } else {
      return false;
    }
    point_at(i);
    tensor.data = first_element(tensor);
    tensor.byte_offset = 0;
    if (tensor.device.device_type == kDLCUDAManaged) tensor.device.device_type = kDLCUDA;
    if (tensor.device.device_type == kDLCUDAHost || tensor.device.device_type == kDLCPU) tensor.device = {kDLCPU, 0};
    plain.shape = tensor.shape;
    return tensor.ndim == parameter.rank && !memcmp(&tensor.dtype, &parameter.dtype, sizeof tensor.dtype);
  }

  Outcome admit_tensor(int i) {
    DLTensor& tensor = tensors[i];
    bool is_host_constant = kParameters[i].kind == kConstant && tensor.device.device_type == kDLCPU;
    bool is_here = tensor.device.device_type == device::kType && tensor.device.device_id == device().device_id;
    if (!(is_here || is_host_constant) || (!tensor.data && elements_of(tensor))) return kRefused;
    if (!admit_layout(i)) return kNeedsCompactCopies;
    if (!is_host_constant) return kDone;
    is_sent[i] = device::kHasOwnMemory;
    constant_bytes += is_sent[i] ? padded(bytes_of(tensor)) : 0;
    if (tensor.dtype.code != kDLFloat || tensor.dtype.bits < 32) return kDone;
    return (tensor.dtype.bits == 32 ? are_finite<float>(tensor) : are_finite<double>(tensor)) ? kDone : kRefused;
  }

  // Kernels index with 32 bits, from an address that is aligned for one element.
  bool admit_layout(int i) {
    DLTensor& tensor = tensors[i];
    bool is_strided = kParameters[i].kind == kStrided, is_empty = !elements_of(tensor);
    Size span = 0;
    for (int64_t axis = tensor.ndim - 1, compact = 1; axis >= 0; compact *= is_empty ? 1 : tensor.shape[axis], --axis) {
      int64_t stride = tensor.strides && !is_empty && tensor.shape[axis] > 1 ? tensor.strides[axis] : compact;
      if (is_strided ? stride < 0 : stride != compact) return false;
      strides[i][axis] = stride;
      span += Size(stride) * (tensor.shape[axis] - 1);
    }
    tensor.strides = is_strided ? strides[i] : nullptr;
    return is_empty || (span < kMostElements && uintptr_t(tensor.data) % (tensor.dtype.bits / 8) == 0);
  }

  // In one copy, to the start of the scratch memory.
  int send_constants(char* target) {
    char* staged = constant_bytes ? static_cast<char*>(calloc(constant_bytes, 1)) : nullptr;
    if (constant_bytes && !staged) return fail("MemoryError", "no memory for %zu bytes of constants", constant_bytes);
    for (size_t i = 0, offset = 0; i < kArguments; ++i) {
      if (!is_sent[i]) continue;
      memcpy(staged + offset, tensors[i].data, bytes_of(tensors[i]));
      tensors[i].data = target + offset, tensors[i].device = device();
      offset += padded(bytes_of(tensors[i]));
    }
    return staged ? device::upload(target, staged, constant_bytes) : 0;
  }

  void point_at(int i) {
    values[i] = {kTVMFFIDLTensorPtr};
    values[i].v_ptr = &tensors[i];
  }

  TVMFFIAny values[kCount + 1];
  DLTensor tensors[kCount + 1];
  int64_t strides[kCount][kMostAxes];
  Plan plan;
  size_t constant_bytes = 0;
  bool is_sent[kCount] = {}, returns_length = false;
};
}  // namespace

extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_call(void*, const TVMFFIAny* given, int32_t count, TVMFFIAny* result) {
  if (count != kCount + 2) return fail("TypeError", "expected %d arguments, got %d", kCount + 2, count);
  Call call;
  *result = {kTVMFFIInt};
  if ((result->v_int64 = call.admit(given + 2, kCount))) return 0;
  // Python cannot repeat this check, so the error is raised here.
  if (!call.has_valid_tables()) return result->v_int64 = kRefused, fail("ValueError", "%s", call.refusal());
  bool has_own_stream = given[0].type_index == kTVMFFIInt;
  void* stream = has_own_stream ? given[0].v_ptr : current_ffi_stream(device::kType, call.device().device_id);
  void* scratch;
  Borrowed borrowed;
  int64_t words = call.scratch_words();
  if (const DLTensor* lent = tensor_in(given[1])) {
    scratch = bytes_of(*lent) >= words * 8 ? first_element(*lent) : nullptr;
  } else {
    scratch = words && !has_own_stream ? borrowed.take(call.device(), words) : nullptr;
  }
  if (words && !scratch) return result->v_int64 = -words, 0;
  return call.run(stream, scratch, borrowed, result->v_int64);
}
