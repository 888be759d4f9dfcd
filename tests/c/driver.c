// A stand-in for libcuda.so.1 that runs nothing, and prints the path of each library whose kernel it is given.
// Its one GPU is described by STAND_IN_GPU: the compute capability, KiB of shared memory, and the driver's CUDA.
// That is a major version and an optional minor one, which is otherwise 4.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int setting(int number) {
  int values[] = {0, 0, 0, 4};
  sscanf(getenv("STAND_IN_GPU"), "%d %d %d.%d", values, values + 1, values + 2, values + 3);
  return values[number];
}

int cuInit(unsigned flags) { return 0; }
int cuGetErrorString(int status, const char** text) { return *text = "invalid device ordinal", 0; }
int cuDriverGetVersion(int* version) { return *version = setting(2) * 1000 + setting(3) * 10, 0; }
int cuDeviceGet(int* device, int index) { return *device = 0, index ? 101 : 0; }
int cuDeviceGetName(char* name, int size, int device) { return strcpy(name, "Stand-in GPU"), 0; }
int cuCtxGetDevice(int* index) { return *index = 0; }
int cuThreadExchangeStreamCaptureMode(int* mode) { return 0; }
int cuLibraryGetKernel(void** kernel, void* library, const char* name) { return *kernel = library, 0; }
int cuKernelSetAttribute(int attribute, int bytes, void* kernel, int device) { return 0; }

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  if (attribute == 75 || attribute == 76) return *value = attribute == 75 ? setting(0) / 10 : setting(0) % 10, 0;
  return *value = attribute == 97 ? setting(1) * 1024 : 80, 0;
}

int cuLibraryLoadData(const void** library, const void* image, ...) { return *library = image, 0; }

struct LaunchConfig { unsigned grid[3], block[3], shared_bytes; long stream; int* attributes; unsigned count; };

int cuLaunchKernelEx(const struct LaunchConfig* config, void* kernel, ...) {
  Dl_info library;
  dladdr(kernel, &library);
  int is_dependent = config->count && config->attributes[0] == 6 && config->attributes[2];
  printf("%s on stream %ld%s\n", library.dli_fname, config->stream, is_dependent ? ", dependent" : "");
  return 0;
}
