// What a module holds in place of a kernel's machine code. The driver compiles the kernel at its first launch.
#pragma once
#include <stddef.h>

struct Image {
  const char* library;
  const char* command;  // For the shell. It writes the library.
  size_t most_shared_bytes;
  void (*run)(void* arguments);
};
