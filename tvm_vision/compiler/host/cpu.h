// The CPU as a device, and the services that TVM's code expects of its runtime.
// No thread outlives its parallel loop, which keeps calls safe from any thread and after fork().
#pragma once
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

#include "signature.h"

namespace device {
constexpr DLDeviceType kType = kDLCPU;
constexpr bool kHasOwnMemory = false;

struct Scope {
  Scope(int index, void* stream) {}
  int status = 0;
};

inline int upload(void* target, void* data, size_t bytes) { return 0; }

struct Mailbox {
  int open() { return 0; }
  int32_t* address() { return &value; }
  int wait(int64_t& number) { return number = value, 0; }
  int32_t value;
};
}  // namespace device

struct Group { void* barrier; int tasks; };  // The layout of TVMParallelGroupEnv.
typedef int (*Task)(int task, Group* group, void* closure);

namespace {
constexpr int kTasksPerThread = 8, kMostThreads = 4096;

struct Loop { Task run; void* closure; Group group; int next, spare_threads, status; };

// Each thread starts one more while tasks remain, so a short loop does not pay for threads that it cannot use.
void* work(void* argument) {
  Loop* loop = static_cast<Loop*>(argument);
  pthread_t helper;
  bool is_helped = __atomic_load_n(&loop->next, __ATOMIC_RELAXED) < loop->group.tasks &&
                   __sync_fetch_and_sub(&loop->spare_threads, 1) > 0 && !pthread_create(&helper, nullptr, work, loop);
  for (int task; (task = __sync_fetch_and_add(&loop->next, 1)) < loop->group.tasks;)
    __sync_fetch_and_or(&loop->status, loop->run(task, &loop->group, loop->closure));
  if (is_helped) pthread_join(helper, nullptr);
  return nullptr;
}

int launch(Task run, void* closure, int requested_tasks) {
  long threads;
  if (const char* setting = getenv("TVM_NUM_THREADS")) {
    // Not strtol: compiled against glibc 2.38 or later, it would keep the module from loading on any older one.
    const char* rest = setting;
    for (threads = 0; *rest >= '0' && *rest <= '9' && threads <= kMostThreads; ++rest)
      threads = threads * 10 + (*rest - '0');
    if (*rest || threads > kMostThreads)
      return fail("ValueError", "TVM_NUM_THREADS: expected an integer from 1 to %d, got '%s'", kMostThreads, setting);
  } else {
    cpu_set_t cores;
    threads = sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
  }
  Loop loop = {run, closure, {nullptr, threads > 1 ? int(threads) * kTasksPerThread : 1}, 0, int(threads) - 1, 0};
  work(&loop);
  return loop.status;
}

void* allocate(int device_type, int device, uint64_t bytes, int type_code, int bits) {
  return aligned_alloc(64, (bytes + 63) / 64 * 64);
}

int release(int device_type, int device, void* memory) { return free(memory), 0; }
}  // namespace

// TVM's code calls through these pointers. They are hidden, so loading the module leaves them alone.
extern "C" {
int (*__TVMBackendParallelLaunch)(Task, void*, int) = launch;
void* (*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int) = allocate;
int (*__TVMBackendFreeWorkspace)(int, int, void*) = release;
}

// A host with a thread pool of its own, such as onnxruntime, runs the parallel loops on that.
extern "C" TVM_FFI_DLL_EXPORT void tvm_vision_module_use_threads(int (*launcher)(Task, void*, int)) {
  __TVMBackendParallelLaunch = launcher;
}
