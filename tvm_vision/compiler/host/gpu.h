// An NVIDIA GPU as a device.
#pragma once
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "driver.h"
#include "signature.h"

#ifndef DEVICE_TYPE
#define DEVICE_TYPE kDLCUDA
#endif

namespace device {
constexpr DLDeviceType kType = DEVICE_TYPE;
constexpr bool kHasOwnMemory = true;
constexpr int kMostDevices = 64;

// While it lives, this thread's work goes to one device and stream. The thread need not have a context.
struct Scope {
  Scope(int index, void* stream) : index(index), stream(stream), outer(current) {
    current = this;
    if (!driver.load_library) {
      status = fail("CUDAError", "%s", "an NVIDIA driver of version 525 or later is needed, and none was found");
    } else if (index < 0 || index >= kMostDevices) {
      status = fail("ValueError", "expected a device from 0 to %d, got %d", kMostDevices - 1, index);
    } else if (int found; driver.current_device(&found) || found != index) {
      status = driver.check(push_primary_context());
      has_pushed = !status;
    }
  }

  ~Scope() {
    if (Driver::Handle context; has_pushed) driver.pop_context(&context);
    current = outer;
  }

  // The CUDA graph that captures the stream, if there is one.
  Driver::Handle graph() const {
    int is_capturing = 0;
    Driver::Handle graph = nullptr;
    if (stream) driver.capture_info(stream, &is_capturing, nullptr, &graph, nullptr, nullptr);
    return is_capturing ? graph : nullptr;
  }

  static inline thread_local Scope* current;
  const Driver& driver = Driver::get();
  const int index;
  void* const stream;
  int status = 0;
  bool has_launched = false;

 private:
  int push_primary_context() {
    static Driver::Handle contexts[kMostDevices];
    Driver::Handle context = __atomic_load_n(&contexts[index], __ATOMIC_ACQUIRE);
    if (!context) {
      if (int error = driver.initialize(0) ?: driver.primary_context(&context, index)) return error;
      __atomic_store_n(&contexts[index], context, __ATOMIC_RELEASE);
    }
    return driver.push_context(context);
  }

  Scope* const outer;
  bool has_pushed = false;
};

// Work that is done once. It may be what a CUDA graph cannot capture, and still leaves a capture intact.
struct Setup {
  Setup() { pthread_mutex_lock(&mutex), Driver::get().exchange_capture_mode(&mode); }
  ~Setup() { Driver::get().exchange_capture_mode(&mode), pthread_mutex_unlock(&mutex); }
  static inline pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  int mode = Driver::kCaptureRelaxed;
};

// Pinned memory to copy large constants from. The driver synchronizes before it copies much from pageable memory.
// Buffers are kept for later calls, since freeing one synchronizes too.
struct Staging {
  // The driver sends up to kInlineBytes along with the stream's commands. Past kMostBytes in flight, callers wait.
  static constexpr size_t kInlineBytes = 64 << 10, kMostBytes = 256 << 20, kHeaderBytes = 128;

  // A buffer that no stream is reading, or null.
  static Staging* take(size_t bytes) {
    static Staging* first;
    static size_t total;
    size_t capacity = kInlineBytes;
    while (capacity < bytes) capacity *= 2;
    Setup setup;
    for (Staging* buffer = first; buffer; buffer = buffer->next)
      if (buffer->capacity >= bytes && !__atomic_load_n(&buffer->is_in_use, __ATOMIC_ACQUIRE))
        return buffer->is_in_use = 1, buffer;
    void* memory;
    if (total + capacity > kMostBytes) return nullptr;
    if (Driver::get().allocate_pinned(&memory, kHeaderBytes + capacity, Driver::kPortableAndMapped)) return nullptr;
    total += capacity;
    *static_cast<Staging*>(memory) = {1, capacity, first};
    return first = static_cast<Staging*>(memory);
  }

  int send(const Scope& scope, void* target, const void* data, size_t bytes) {
    void* pinned = memcpy(reinterpret_cast<char*>(this) + kHeaderBytes, data, bytes);
    int error = scope.driver.copy_in(target, pinned, bytes, scope.stream);
    return error ?: scope.driver.fill(&is_in_use, 0, 1, scope.stream);
  }

  uint32_t is_in_use;  // The stream clears it after the copy.
  size_t capacity;
  Staging* next;
};

// Copies `data`, which is from malloc, in stream order, and frees it. A CUDA graph keeps it for as long as it lives.
inline int upload(void* target, void* data, size_t bytes) {
  const Scope& scope = *Scope::current;
  const Driver& driver = scope.driver;
  Driver::Handle graph = scope.graph(), object;
  Staging* staging = graph || bytes <= Staging::kInlineBytes ? nullptr : Staging::take(bytes);
  int error = staging ? staging->send(scope, target, data, bytes) : driver.copy_in(target, data, bytes, scope.stream);
  if (graph && !error) {
    error = driver.create_object(&object, data, free, 1, 1) ?: driver.give_to_graph(graph, object, 1, 1);
  } else {
    free(data);
  }
  return driver.check(error);
}

// A number in the host's memory that a kernel writes once. Polling it is several microseconds quicker than a copy.
class Mailbox {
 public:
  int open() {
    const Scope& scope = *Scope::current;
    if (scope.graph())
      return fail("RuntimeError", "%s", "a CUDA graph cannot capture a result whose length depends on the data");
    if (!__atomic_load_n(&slots, __ATOMIC_ACQUIRE)) {
      Setup setup;
      void* memory = slots;
      if (int error = memory ? 0 : scope.driver.allocate_pinned(&memory, kSlots * kBytes, Driver::kPortableAndMapped))
        return scope.driver.check(error);
      __atomic_store_n(&slots, static_cast<char*>(memory), __ATOMIC_RELEASE);
    }
    for (slot = 0; __atomic_test_and_set(&is_taken[slot], __ATOMIC_ACQUIRE); slot = (slot + 1) % kSlots)
      if (slot == kSlots - 1) sched_yield();
    __atomic_store_n(address(), kEmpty, __ATOMIC_SEQ_CST);
    return 0;
  }

  ~Mailbox() {
    if (slot >= 0) __atomic_clear(&is_taken[slot], __ATOMIC_RELEASE);
  }

  int32_t* address() { return reinterpret_cast<int32_t*>(slots + slot * kBytes); }

  // After a short while it leaves the waiting to the driver, which may sleep, and which reports a fault.
  int wait(int64_t& number) {
    const Scope& scope = *Scope::current;
    for (int64_t end = now() + kWatchedNanoseconds; (number = read()) == kEmpty;) {
      if (now() < end) continue;
      int error = scope.driver.synchronize(scope.stream);
      number = read();
      return scope.driver.check(error);
    }
    return 0;
  }

 private:
  static constexpr int kSlots = 256, kBytes = 64, kEmpty = -1, kWatchedNanoseconds = 500000;

  static int64_t now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
  }

  int32_t read() { return __atomic_load_n(address(), __ATOMIC_ACQUIRE); }

  static inline char* slots;
  static inline bool is_taken[kSlots];
  int slot = -1;
};
}  // namespace device
