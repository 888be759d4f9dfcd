// The services that a CPU module expects of TVM's runtime, so that tvm-ffi alone can load it.
// No thread outlives its parallel loop, which keeps calls safe from any thread and after fork().
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>

enum { kTasksPerThread = 8 };

typedef struct { void* barrier; int tasks; } Group;  // The layout of TVMParallelGroupEnv.
typedef int (*Task)(int task, Group* group, void* closure);
typedef struct { Task run; void* closure; Group group; atomic_int next, spare_threads, status; } Loop;

// Each thread starts one more while tasks remain, so a short loop does not pay for threads that it cannot use.
static void* work(void* argument) {
  Loop* loop = argument;
  pthread_t helper;
  int helped = loop->next < loop->group.tasks && loop->spare_threads-- > 0 && !pthread_create(&helper, 0, work, loop);
  for (int task; (task = loop->next++) < loop->group.tasks;) loop->status |= loop->run(task, &loop->group, loop->closure);
  if (helped) pthread_join(helper, 0);
  return 0;
}

static int launch(Task run, void* closure, int requested_tasks) {
  const char* setting = getenv("TVM_NUM_THREADS");
  cpu_set_t cores;
  int threads = setting ? atoi(setting) : sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
  Loop loop = {run, closure, {0, threads > 1 ? threads * kTasksPerThread : 1}, 0, threads - 1, 0};
  work(&loop);
  return loop.status;
}

static void* allocate(int device_type, int device, uint64_t bytes, int type_code, int bits) {
  return aligned_alloc(64, (bytes + 63) / 64 * 64);
}

static int release(int device_type, int device, void* memory) { return free(memory), 0; }

// Generated code calls through these pointers. They are hidden so that loading the module leaves them alone.
#pragma GCC visibility push(hidden)
int (*__TVMBackendParallelLaunch)(Task, void*, int) = launch;
void* (*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int) = allocate;
int (*__TVMBackendFreeWorkspace)(int, int, void*) = release;
