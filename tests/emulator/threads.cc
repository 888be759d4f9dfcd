// Runs a kernel's threads as fibers.
//
// A thread runs until it has to wait, and a warp runs on until all of it waits at a barrier, so whoever goes first gets
// as far ahead of the others as CUDA allows. `set_order` decides who that is, among lanes, warps and blocks alike.
// Blocks run one at a time, except in the interleaved order, where a few take turns from barrier to barrier.
#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

#include "cuda.h"

namespace emulator {
__thread Thread* current __attribute__((tls_model("initial-exec")));

namespace {
enum Order { kForward, kBackward, kShuffled, kInterleaved };
enum State { kReady, kAtWarp, kAtBarrier, kDone };
constexpr size_t kStackBytes = 1 << 17, kGuardBytes = 4096, kCacheLineBytes = 64;
constexpr unsigned kResidentBlocks = 6;
constexpr unsigned char kPoison = 0xA5;

struct Fiber : Thread {
  void* resume[5];  // For GCC's own setjmp, which is several times faster than libc's.
  Fiber* next;      // Who runs when it waits: another lane, or the scheduler.
  State state;
  uint64_t offered;
  std::unique_ptr<char[]> stack;
};

struct Block {
  std::vector<std::unique_ptr<Fiber>> fibers;
  std::vector<unsigned char> shared;
  int barrier_vote;
};

std::mutex one_launch;
Order order;
std::mt19937 generator;
Block resident[kResidentBlocks], *running;
Fiber scheduler;
void (*body)(void*);
void* closure;
uint64_t exchanged[32][32];

// The compiler must not look into these: it would take a call of them for one that cannot come back through setjmp.
[[gnu::noipa]] void resume(Fiber* fiber) { current = fiber, __builtin_longjmp(fiber->resume, 1); }
[[gnu::noipa]] void enter(ucontext_t* context) { setcontext(context); }

[[gnu::noipa]] void hand_over(Fiber* self) {
  if (!__builtin_setjmp(self->resume)) resume(self->next);
}

void wait(State state, uint64_t offered = 0) {
  Fiber* self = static_cast<Fiber*>(current);
  self->state = state, self->offered = offered;
  hand_over(self);
}

void live() {
  for (;;) wait(kDone), body(closure);
}

// Stacks differ in length, so that their tops fall in different sets of the cache.
[[gnu::noipa]] void create(std::unique_ptr<Fiber>& fiber) {
  static size_t created;
  size_t stack_bytes = kStackBytes + created++ * 9 % 64 * kCacheLineBytes;
  fiber = std::make_unique<Fiber>();
  fiber->next = &scheduler;
  fiber->stack.reset(new char[stack_bytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber->stack.get(), 0, stack_bytes};
  makecontext(&context, live, 0);
  current = fiber.get();
  if (!__builtin_setjmp(scheduler.resume)) enter(&context);
}

std::vector<unsigned> ordered(unsigned count) {
  std::vector<unsigned> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  if (order == kBackward) std::reverse(numbers.begin(), numbers.end());
  if (order >= kShuffled) std::shuffle(numbers.begin(), numbers.end(), generator);
  return numbers;
}

// Returns whether the warp's lanes all stopped in the same way.
bool run_warp(unsigned warp, const std::vector<unsigned>& lanes) {
  auto* first = &running->fibers[warp * 32];
  Fiber* last = &scheduler;
  for (unsigned lane : lanes) last = last->next = first[lane].get();
  last->next = &scheduler;
  for (;;) {
    hand_over(&scheduler);
    for (unsigned lane = 0; lane < 32; ++lane) {
      if (first[lane]->state != first[0]->state) return false;
      exchanged[warp][lane] = first[lane]->offered;
    }
    if (first[0]->state != kAtWarp) return true;
  }
}

const char* run_to_barrier(unsigned threads) {
  auto& fibers = running->fibers;
  std::vector<unsigned> lanes = ordered(32);
  for (unsigned warp : ordered(threads / 32))
    if (!run_warp(warp, lanes)) return "only part of a warp reached a collective call";
  running->barrier_vote = 0;
  for (unsigned thread = 0; thread < threads; ++thread) {
    if (fibers[thread]->state != fibers[0]->state) return "only part of a block reached a barrier";
    running->barrier_vote += fibers[thread]->offered;
  }
  return nullptr;
}

void start(Block& block, unsigned index, unsigned threads, size_t shared_bytes) {
  while (block.fibers.size() < threads) create(block.fibers.emplace_back());
  block.shared.assign(shared_bytes + kGuardBytes, kPoison);
  for (unsigned thread = 0; thread < threads; ++thread)
    static_cast<Thread&>(*block.fibers[thread]) = {dim3(thread), dim3(index), block.shared.data()};
}

// Interleaved blocks start in order, as they do on a GPU, and each turn lasts for a random number of barriers.
const char* run_grid(unsigned blocks, unsigned threads, size_t shared_bytes) {
  std::vector<unsigned> indices = ordered(blocks);
  if (order == kInterleaved) std::sort(indices.begin(), indices.end());
  const std::vector<unsigned char> intact(kGuardBytes, kPoison);
  std::vector<Block*> active;
  unsigned started = 0;
  for (; started < std::min(blocks, order == kInterleaved ? kResidentBlocks : 1); ++started)
    start(*active.emplace_back(resident + started), indices[started], threads, shared_bytes);
  for (size_t turn = 0; !active.empty();) {
    if (order == kInterleaved && generator() % 3 == 0) turn = generator();
    running = active[turn % active.size()];
    if (const char* error = run_to_barrier(threads)) return error;
    if (running->fibers[0]->state != kDone) continue;
    const unsigned char* guard = running->shared.data() + shared_bytes;
    if (memcmp(guard, intact.data(), kGuardBytes)) return "a write past the end of shared memory";
    if (started < blocks) start(*running, indices[started++], threads, shared_bytes);
    else active.erase(active.begin() + turn % active.size());
  }
  return nullptr;
}
}  // namespace

int barrier(int vote) { return wait(kAtBarrier, vote != 0), running->barrier_vote; }

const uint64_t* exchange(uint64_t value) { return wait(kAtWarp, value), exchanged[current->thread.x / 32]; }

const char* launch(unsigned blocks, unsigned threads, size_t shared_bytes, void (*run)(void*), void* argument) {
  if (threads % 32 || threads > 1024) return "a block is at most 32 whole warps";
  std::lock_guard lock(one_launch);
  body = run, closure = argument;
  const char* error = run_grid(blocks, threads, shared_bytes);
  if (error)
    for (Block& block : resident) block.fibers.clear();
  return error;
}
}  // namespace emulator

extern "C" void set_order(int order) { emulator::order = emulator::Order(order), emulator::generator.seed(0); }
