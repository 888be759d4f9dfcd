// What a module exports for `entry.h`, besides `call`.
#pragma once
#include "signature.h"

extern "C" {
TVM_FFI_DLL_EXPORT bool tvm_vision_module_plan(const Size* symbols, Plan& plan) { return make_plan(symbols, plan); }
TVM_FFI_DLL_EXPORT const char* tvm_vision_module_error() { return last_error; }
}
