// An entry: one variant of an operator, with a module for each target. It picks the device's module and calls it.
//
// The file that includes this one defines `open_module`, which says where the modules are.
#pragma once
#include <atomic>

#include "driver.h"
#include "signature.h"

namespace {
using Status = tvm_vision_status;
constexpr Status kOk = {TVM_VISION_OK, ""};
constexpr int kMostDevices = 64;

#define RETURN_IF_FAILED(call) \
  if (Status status = (call); status.code) return status

// Returns a handle from dlopen, or a status that says why there is none.
Status open_module(const char* file, void*& library);

template <class... Values> Status refuse(tvm_vision_code code, const char* format, Values... values) {
  snprintf(last_error, sizeof last_error, format, values...);
  return {code, last_error};
}

template <class... Values> Status bad_argument(const char* format, Values... values) {
  return refuse(TVM_VISION_BAD_ARGUMENT, format, values...);
}

Status status_of(bool is_planned, const Plan& plan) { return is_planned ? kOk : bad_argument("%s", plan.refusal); }

// As in runtime/fit.py. The CPU has the capability 0.
struct Hardware { int capability, shared_bytes, cuda, cuda_minor; };

Status inspect(int index, Hardware& gpu) {
  const Driver& driver = Driver::get();
  if (!driver.initialize) return refuse(TVM_VISION_FAILED, "%s", "no NVIDIA driver is installed");
  int device, major, minor, version;
  int error = driver.initialize(0) ?: driver.find_device(&device, index) ?: driver.version(&version)
              ?: driver.attribute(&major, Driver::kCapabilityMajor, device)
              ?: driver.attribute(&minor, Driver::kCapabilityMinor, device)
              ?: driver.attribute(&gpu.shared_bytes, Driver::kMostSharedBytes, device);
  if (driver.check(error)) return {TVM_VISION_FAILED, last_error};
  gpu.capability = major * 10 + minor;
  gpu.cuda = version / 1000;
  gpu.cuda_minor = version % 1000 / 10;
  return kOk;
}

// One module of an entry, and the hardware that it needs.
struct Build {
  const char* file;
  Hardware least;
  int last_capability;

  bool fits(const Hardware& own) const {
    const int version = own.cuda * 100 + own.cuda_minor;
    const bool is_ptx = last_capability >= least.capability + 10;
    // Before CUDA 13.2, a Jetson Orin runs no machine code but its own.
    if (own.capability == 87 && version < 1302 && !is_ptx && least.capability != 87) return false;
    return least.capability <= own.capability && own.capability <= last_capability &&
           least.shared_bytes <= own.shared_bytes && least.cuda * 100 + least.cuda_minor <= version;
  }
};

struct Module {
  Planner planner;
  const char* (*error)();
  TVMFFISafeCallType call;
};

Status load(const Build& build, std::atomic<Module*>& slot) {
  void* library;
  RETURN_IF_FAILED(open_module(build.file, library));
  void* planner = dlsym(library, "tvm_vision_module_plan");
  if (!planner) return refuse(TVM_VISION_NO_CODE, "%s", dlerror());
  Module* module = new Module{Planner(planner), decltype(Module::error)(dlsym(library, "tvm_vision_module_error")),
                              TVMFFISafeCallType(dlsym(library, "__tvm_ffi_call"))};
  if (Module* none = nullptr; !slot.compare_exchange_strong(none, module)) delete module;
  return kOk;
}

// It has no constructor or destructor, so it can be called while a program starts or exits.
struct Entry {
  const char *name, *targets;
  Signature signature;
  int build_count;
  const Build* builds;  // The best first.
  std::atomic<Module*> any{}, on_device[1 + kMostDevices]{};

  Status planner_for(int device, Planner& planner) {
    if (device < TVM_VISION_CPU || device >= kMostDevices)
      return bad_argument("device: expected TVM_VISION_CPU or 0 to %d, got %d", kMostDevices - 1, device);
    if (!on_device[1 + device]) RETURN_IF_FAILED(choose(device));
    planner = on_device[1 + device].load()->planner;
    return kOk;
  }

  // For the results' shapes, which are the same on every device. A module loads without its device.
  Status any_planner(Planner& planner) {
    if (!any) RETURN_IF_FAILED(load(builds[0], any));
    planner = any.load()->planner;
    return kOk;
  }

  // Runs a call that the device's planner has accepted. It reads the values' data and numbers, and the plan's shapes.
  // With `length`, the last result, a single int32, goes there instead, and the call synchronizes.
  Status launch(int device, const Plan& plan, const Value* values, void* scratch, void* stream,
                int64_t* length = nullptr) const {
    const DLDevice place = {device < 0 ? kDLCPU : kDLCUDA, device < 0 ? 0 : device};
    int64_t shapes[kMostParameters][kMostAxes], words = plan.used_scratch_words();
    DLTensor tensors[kMostParameters], lent = {scratch, place, 1, {kDLInt, 64, 1}, &words};
    TVMFFIAny given[2 + kMostParameters], outcome = {};
    given[0] = {kTVMFFIInt}, given[0].v_ptr = stream;
    given[1] = {kTVMFFIDLTensorPtr}, given[1].v_ptr = &lent;
    for (int i = 0; i < signature.parameter_count; ++i) {
      const Parameter& parameter = signature.parameters[i];
      TVMFFIAny& value = given[2 + i];
      if (parameter.kind == kInteger) {
        value = {kTVMFFIInt}, value.v_int64 = values[i].number;
      } else if (parameter.kind == kReal) {
        value = {kTVMFFIFloat}, value.v_float64 = values[i].number;
      } else {
        for (int axis = 0; axis < parameter.rank; ++axis) shapes[i][axis] = plan.shapes[i][axis];
        tensors[i] = {values[i].data, place, parameter.rank, parameter.dtype, shapes[i]};
        RETURN_IF_FAILED(check_pointer(parameter.name, values[i].data, bytes_of(tensors[i]), parameter.dtype.bits / 8));
        value = {kTVMFFIDLTensorPtr}, value.v_ptr = &tensors[i];
      }
    }
    if (length) given[1 + signature.parameter_count] = {kTVMFFINone};
    const Module& module = *on_device[1 + device];
    if (module.call(nullptr, given, 2 + signature.parameter_count, &outcome))
      return {outcome.v_int64 < 0 ? TVM_VISION_BAD_ARGUMENT : TVM_VISION_FAILED, module.error()};
    // Nothing else is left for `call` to refuse.
    if (outcome.v_int64 < 0) return bad_argument("%s: expected finite numbers in its constants", name);
    if (length) *length = outcome.v_int64;
    return kOk;
  }

  static Status check_pointer(const char* name, const void* pointer, size_t bytes, int alignment) {
    if (!bytes || (pointer && uintptr_t(pointer) % alignment == 0)) return kOk;
    if (!pointer) return bad_argument("%s: expected a pointer, got null", name);
    return bad_argument("%s: expected a pointer aligned to %d bytes, got %p", name, alignment, pointer);
  }

  Status choose(int device) {
    Hardware own = {};
    if (device >= 0) RETURN_IF_FAILED(inspect(device, own));
    for (int i = 0; i < build_count; ++i)
      if (builds[i].fits(own)) return load(builds[i], on_device[1 + device]);
    if (device < 0) return refuse(TVM_VISION_NO_CODE, "%s was not compiled for the CPU, only for %s", name, targets);
    return refuse(TVM_VISION_NO_CODE,
                  "%s was not compiled for cuda:%d (sm_%d, %d KiB of shared memory, a driver for CUDA %d.%d), "
                  "only for %s",
                  name, device, own.capability, own.shared_bytes / 1024, own.cuda, own.cuda_minor, targets);
  }
};
}  // namespace
