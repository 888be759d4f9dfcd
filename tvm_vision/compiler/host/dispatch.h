// The body of libtvm_vision.so: the C interface to the modules in its folder.
// The compiler adds an Entry and the public functions for each name, and the table `kEntries`.
#pragma once
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "entry.h"

#pragma GCC visibility push(default)
#include "tvm_vision.h"
#pragma GCC visibility pop

namespace {
constexpr int kScratchAlignment = 16;

// Found while this library is being loaded, because the program may change its directory afterwards.
const struct Folder {
  Folder() {
    Dl_info self;
    if (dladdr(&kOk, &self) && realpath(self.dli_fname, path)) *strrchr(path, '/') = 0;
  }
  char path[PATH_MAX] = ".";
} folder;

Status open_module(const char* file, void*& library) {
  char path[2 * PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", folder.path, file);
  library = dlopen(path, RTLD_NOW);
  return library ? kOk : refuse(TVM_VISION_NO_CODE, "%s", dlerror());
}

// One call from C. An entry's own functions give `sizes`, each symbol's value. A call by name gives shapes instead.
struct CCall {
  Entry& entry;
  const int64_t* sizes;
  const Value* values;

  Status result_shapes(int64_t* extents) const {
    if (!extents) return bad_argument("%s", "shapes: expected a pointer, got null");
    const Signature& signature = entry.signature;
    Planner planner;
    Plan plan;
    RETURN_IF_FAILED(entry.any_planner(planner));
    RETURN_IF_FAILED(make_plan(planner, signature.argument_count, plan));
    for (int i = signature.argument_count; i < signature.parameter_count; ++i)
      for (int axis = 0; axis < signature.parameters[i].rank; ++axis) *extents++ = plan.shapes[i][axis];
    return kOk;
  }

  Status scratch_bytes(int device, size_t* bytes) const {
    if (!bytes) return bad_argument("%s", "bytes: expected a pointer, got null");
    Planner planner;
    Plan plan;
    RETURN_IF_FAILED(entry.planner_for(device, planner));
    RETURN_IF_FAILED(make_plan(planner, entry.signature.argument_count, plan));
    *bytes = plan.used_scratch_words() * 8;
    return kOk;
  }

  Status run(int device, void* scratch, size_t bytes, void* stream) const {
    Planner planner;
    Plan plan;
    RETURN_IF_FAILED(entry.planner_for(device, planner));
    RETURN_IF_FAILED(make_plan(planner, entry.signature.parameter_count, plan));
    RETURN_IF_FAILED(status_of(entry.signature.check_reals(values, plan), plan));
    const size_t needed = plan.used_scratch_words() * 8;
    if (bytes < needed) return bad_argument("scratch: expected at least %zu bytes, got %zu", needed, bytes);
    RETURN_IF_FAILED(Entry::check_pointer("scratch", scratch, needed, kScratchAlignment));
    return entry.launch(device, plan, values, scratch, stream);
  }

  Status make_plan(Planner planner, int count, Plan& plan) const {
    const Signature& signature = entry.signature;
    return status_of(sizes ? signature.plan_sizes(planner, sizes, plan)
                           : signature.plan_values(planner, values, count, plan), plan);
  }
};

template <Entry& entry>
constexpr tvm_vision_entry listed(const char* name, const char* id, int arguments, int results,
                                  const tvm_vision_parameter* parameters) {
  auto scratch_bytes = [](int device, const Value* values, size_t* bytes) {
    return CCall{entry, nullptr, values}.scratch_bytes(device, bytes);
  };
  auto run = [](int device, const Value* values, void* scratch, size_t bytes, void* stream) {
    return CCall{entry, nullptr, values}.run(device, scratch, bytes, stream);
  };
  return {name, id, arguments, results, parameters, scratch_bytes, run};
}

// `entries` are those of `tvm_vision_entries`, in the same order.
Status result_shapes_of(const tvm_vision_entry* wanted, const tvm_vision_entry* table, Entry* const* entries,
                        const Value* values, int64_t* extents) {
  for (int i = 0; table[i].name; ++i)
    if (&table[i] == wanted) return CCall{*entries[i], nullptr, values}.result_shapes(extents);
  return bad_argument("%s", "entry: expected one from this library's tvm_vision_entries()");
}
}  // namespace
