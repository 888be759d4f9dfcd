// CUDA support for the CPU-only wheel of TVM 0.19, as a library that is loaded beside it. See addon.py.
//
// The wheel ships the sources of TVM's CUDA runtime, which are compiled here as they are. Its libtvm.so holds the CUDA
// code generator but does not register it, and the wheel has no headers for it. The declarations below only name its
// symbols, so they are tied to that wheel's ABI.
#define DMLC_USE_LOGGING_LIBRARY <tvm/runtime/logging.h>
#include <cuda.h>

// Weak, so that this library also loads on a machine with no driver.
#pragma weak cuDeviceGetName
#pragma weak cuFuncSetAttribute
#pragma weak cuGetErrorName
#pragma weak cuLaunchKernel
#pragma weak cuMemsetD32_v2
#pragma weak cuModuleGetFunction
#pragma weak cuModuleGetGlobal_v2
#pragma weak cuModuleLoadData
#pragma weak cuModuleUnload

#include "src/runtime/cuda/cuda_device_api.cc"
#include "src/runtime/cuda/cuda_module.cc"
#include "src/runtime/graph_executor/cuda_graph/graph_runtime_cuda_graph.cc"

namespace tvm {
class GlobalVar : public runtime::ObjectRef {};

namespace tir {
class PrimFunc : public runtime::ObjectRef {};
}  // namespace tir

namespace codegen {
struct CodeGenC {
  void DeclareFunction(const GlobalVar&, const tir::PrimFunc&);
  void AddFunction(const GlobalVar&, const tir::PrimFunc&);
  alignas(64) char members[1 << 16];  // Far more than the real class needs.
};

struct CodeGenCUDA : CodeGenC {
  CodeGenCUDA();
  ~CodeGenCUDA();
  void Init(bool output_ssa);
  std::string Finish();
};

using Objects = runtime::Array<runtime::ObjectRef>;

TVM_REGISTER_GLOBAL("cuda_addon.source").set_body_typed([](Objects names, Objects functions) {
  CodeGenCUDA generator;
  generator.Init(false);
  for (auto step : {&CodeGenC::DeclareFunction, &CodeGenC::AddFunction}) {
    for (size_t i = 0; i < names.size(); ++i) {
      runtime::ObjectRef name = names[i];
      runtime::ObjectRef function = functions[i];
      (generator.*step)(static_cast<GlobalVar&>(name), static_cast<tir::PrimFunc&>(function));
    }
  }
  return generator.Finish();
});
}  // namespace codegen
}  // namespace tvm
