// A strided copy that helper threads share with its caller.
//
// The caller takes tasks too, and waits only for those that a helper has begun. So a helper that wakes late, or is
// missing after fork(), delays nothing.
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

namespace {
constexpr long kTaskBytes = 32 << 10;
// A helper polls this long before it sleeps: from `wake` to the first frame, and from one frame of a batch to the next.
constexpr long kPollNanoseconds = 200'000;

struct Copy {
  char* target;
  const char* source;
  long pitch, width, bytes;

  void run(long first, long end) const {
    for (long size; first < end; first += size) {
      const long x = first % width;
      size = end - first < width - x ? end - first : width - x;
      memcpy(target + first, source + first / width * pitch + x, size);
    }
  }
};

Copy shared;  // It changes only while no task is unfinished.
int is_in_use, unclaimed, unfinished, wakes, sleepers;

int load(const int& value) { return __atomic_load_n(&value, __ATOMIC_SEQ_CST); }
void store(int& value, int number) { __atomic_store_n(&value, number, __ATOMIC_SEQ_CST); }
int add(int& value, int number) { return __atomic_add_fetch(&value, number, __ATOMIC_SEQ_CST); }

long now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

void take_tasks() {
  for (int later; load(unclaimed) > 0 && (later = add(unclaimed, -1)) >= 0; add(unfinished, -1)) {
    const long end = shared.bytes - later * kTaskBytes;
    shared.run(end > kTaskBytes ? end - kTaskBytes : 0, end);
  }
}

void* help(void*) {
  for (;;) {
    const int seen = load(wakes);
    take_tasks();
    for (const long end = now() + kPollNanoseconds; load(wakes) == seen && now() < end;) sched_yield();
    if (load(wakes) != seen) continue;
    add(sleepers, 1);
    syscall(SYS_futex, &wakes, FUTEX_WAIT_PRIVATE, seen, nullptr);
    add(sleepers, -1);
  }
}
}  // namespace

extern "C" void start(int helpers) {
  for (pthread_t thread; helpers > 0 && !pthread_create(&thread, nullptr, help, nullptr); --helpers)
    pthread_detach(thread);
}

extern "C" void wake() {
  add(wakes, 1);
  if (load(sleepers)) syscall(SYS_futex, &wakes, FUTEX_WAKE_PRIVATE, __INT_MAX__);
}

// Packs `height` runs of `width` bytes, which lie `pitch` bytes apart. While the helpers serve another thread, it does
// so alone.
extern "C" void pack(char* target, const char* source, long pitch, long width, long height) {
  const long bytes = width * height;
  const Copy copy = {target, source, pitch, pitch == width ? bytes : width, bytes};
  const int tasks = (bytes + kTaskBytes - 1) / kTaskBytes;
  if (tasks < 2 || !__sync_bool_compare_and_swap(&is_in_use, 0, 1)) return copy.run(0, bytes);
  shared = copy;
  store(unfinished, tasks);
  store(unclaimed, tasks);
  wake();
  take_tasks();
  while (load(unfinished)) sched_yield();
  store(is_in_use, 0);
}
