// The calls of the CUDA driver that a module makes, on the host's memory and with no streams.
#include <dlfcn.h>
#include <stdlib.h>

#include "cuda.h"
#include "image.h"

static thread_local const char* message;
static int status(const char* error) { return (message = error) ? 1 : 0; }

extern "C" {
int cuGetErrorString(int, const char** text) { return *text = message, 0; }
int cuCtxGetDevice(int* index) { return *index = 0; }
int cuThreadExchangeStreamCaptureMode(int*) { return 0; }
int cuStreamSynchronize(void*) { return 0; }
int cuMemHostAlloc(void** memory, size_t bytes, unsigned) { return *memory = malloc(bytes), 0; }
int cuMemcpyHtoDAsync_v2(void* target, const void* data, size_t bytes, void*) { return memcpy(target, data, bytes), 0; }
int cuMemsetD32Async(unsigned* target, unsigned value, size_t count, void*) {
  while (count--) target[count] = value;
  return 0;
}

int cuLibraryLoadData(Image** library, Image* image, ...) {
  void* code = dlopen(image->library, RTLD_NOW);
  if (!code && system(image->command) == 0) code = dlopen(image->library, RTLD_NOW);
  if (!code) return status("a kernel does not compile or load");
  image->run = reinterpret_cast<decltype(image->run)>(dlsym(code, "run"));
  return *library = image, 0;
}

int cuLibraryGetKernel(void** kernel, void* library, const char*) { return *kernel = library, 0; }

int cuKernelSetAttribute(int, int bytes, const Image* kernel, int) {
  return status(bytes > kernel->most_shared_bytes ? "more shared memory than this architecture has" : nullptr);
}

struct LaunchConfig { dim3 grid, block; unsigned shared_bytes; };
int cuLaunchKernelEx(const LaunchConfig* config, const Image* kernel, void** arguments, void**) {
  if (config->grid.y > 1 || config->grid.z > 1) return status("a grid has one dimension");
  return status(emulator::launch(config->grid.x, config->block.x, config->shared_bytes, kernel->run, arguments));
}
}
