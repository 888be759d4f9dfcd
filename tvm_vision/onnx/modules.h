// The modules that are embedded in the library. Their CPU loops run on onnxruntime's thread pool.
#pragma once
#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "entry.h"
#include "onnxruntime_api.h"

namespace {
constexpr int kTasksPerLoop = 64;

// The node that this thread is running.
thread_local const ort::Context* running_context;

struct TaskGroup { void* barrier; int tasks; };  // As in cpu.h.
using Task = int (*)(int task, TaskGroup* group, void* closure);

// Threads of our own would ignore the session's thread count, and compete with its pool, which spins between nodes.
int run_on_pool(Task task, void* closure, int requested_tasks) {
  struct Loop { Task task; void* closure; TaskGroup group; int status; };
  Loop loop = {task, closure, {nullptr, kTasksPerLoop}};
  auto step = [](void* argument, size_t number) {
    Loop& loop = *static_cast<Loop*>(argument);
    if (loop.task(number, &loop.group, loop.closure)) __atomic_store_n(&loop.status, -1, __ATOMIC_RELAXED);
  };
  return ort::KernelContext_ParallelFor(running_context, step, kTasksPerLoop, 0, &loop) ? -1 : loop.status;
}

// A module's shared library. The generated code defines `all_images`.
struct Image { const char *file, *data; size_t bytes; void* library; };
Image* all_images();

// The descriptor stays open, because the dynamic loader knows a library by its path.
Status load_image(Image& image) {
  const int descriptor = memfd_create("tvm_vision", MFD_CLOEXEC);
  if (descriptor < 0) return refuse(TVM_VISION_FAILED, "cannot load %s: %s", image.file, strerror(errno));
  char path[32];
  snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
  const bool is_written = write(descriptor, image.data, image.bytes) == ssize_t(image.bytes);
  if (!is_written || !(image.library = dlopen(path, RTLD_NOW))) {
    Status status = refuse(TVM_VISION_FAILED, "cannot load %s: %s", image.file, is_written ? dlerror() : "no memory");
    close(descriptor);
    return status;
  }
  if (void* use_threads = dlsym(image.library, "tvm_vision_module_use_threads"))
    reinterpret_cast<void (*)(decltype(run_on_pool)*)>(use_threads)(run_on_pool);
  return kOk;
}

Status open_module(const char* file, void*& library) {
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  Image* image = all_images();
  while (strcmp(image->file, file)) ++image;
  pthread_mutex_lock(&mutex);
  const Status status = image->library ? kOk : load_image(*image);
  library = image->library;
  pthread_mutex_unlock(&mutex);
  return status;
}
}  // namespace
