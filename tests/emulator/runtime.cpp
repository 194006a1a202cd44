// Runs a CUDA grid on one CPU thread.
//
// Each CUDA thread is a fiber. A warp runs as far as it can before the next one starts, in
// ascending or descending order, so a missing barrier gives a wrong result every time. Shared
// memory starts poisoned.
#define _XOPEN_SOURCE 700  // macOS hides ucontext otherwise.
#undef _FORTIFY_SOURCE     // It forbids jumps between stacks.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <vector>

#include "cuda.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

enum State { NEW, READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, DONE };
constexpr size_t STACK_BYTES = 1 << 16, MAX_SHARED_BYTES = 1 << 18, GUARD_BYTES = 1 << 12;
constexpr unsigned char POISON = 0xA5;
using Registers = std::array<unsigned, 6>;

// One thread's part of a wgmma that has been issued.
struct PendingWgmma {
  int *accumulators, count;
  unsigned rows[2][8], descriptor_low, descriptor_high;
  bool keep_accumulators;
};

struct PendingCopy {
  uint4* target;
  const uint4* source;
  int group_index;
};

struct Fiber {
  ucontext_t start_context;
  jmp_buf resume_point;  // Unlike a context, it is switched to without a system call.
  State state = NEW;
  int barrier_line;
  std::vector<PendingWgmma> pending_wgmmas;
  std::deque<PendingCopy> pending_copies;
  int copy_group_count = 0;
  std::vector<char> stack = std::vector<char>(STACK_BYTES);
};

static std::deque<Fiber> fibers;
static Fiber* current_fiber;
static jmp_buf scheduler;
static void (*thread_function)(const void*);
static const void* thread_argument;
alignas(128) static unsigned char shared_memory[MAX_SHARED_BYTES + GUARD_BYTES];
// Only one warp runs at a time. These hold its current and its last complete exchange.
static Registers offered[32], exchanged[32];

static void wait_at(State state, int line) {
  current_fiber->state = state, current_fiber->barrier_line = line;
  if (!_setjmp(current_fiber->resume_point)) _longjmp(scheduler, 1);
}

static void run_fiber() {
  while (true) thread_function(thread_argument), wait_at(DONE, 0);
}

static void resume_fiber(Fiber& fiber) {
  current_fiber = &fiber;
  if (_setjmp(scheduler)) return;
  if (fiber.state != NEW) _longjmp(fiber.resume_point, 1);
  getcontext(&fiber.start_context);
  fiber.start_context.uc_stack.ss_sp = fiber.stack.data();
  fiber.start_context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&fiber.start_context, run_fiber, 0);
  setcontext(&fiber.start_context);
}

// Waits until all 32 lanes have offered registers, and returns them by lane.
static const Registers* exchange(const Registers& registers, int line) {
  offered[threadIdx.x % 32] = registers;
  wait_at(AT_WARP_BARRIER, line);
  return exchanged;
}

// Makes a range of fibers ready, provided that all of them wait in `state` on the same line.
static bool release_fibers(unsigned first, unsigned count, State state) {
  const auto begin = fibers.begin() + first, end = begin + count;
  const int line = begin->barrier_line;
  const auto is_waiting = [=](Fiber& f) { return f.state == state && f.barrier_line == line; };
  if (!std::all_of(begin, end, is_waiting)) return false;
  std::for_each(begin, end, [](Fiber& fiber) { fiber.state = READY; });
  std::memcpy(exchanged, offered, sizeof offered);
  return true;
}

static bool run_block(unsigned thread_count, bool is_reversed) {
  do {
    for (unsigned first = 0; first < thread_count; first += 32) {
      do {
        for (unsigned i = first; i < first + 32; ++i) {
          threadIdx = {is_reversed ? thread_count - 1 - i : i, 0, 0};
          if (fibers[threadIdx.x].state <= READY) resume_fiber(fibers[threadIdx.x]);
        }
      } while (release_fibers(threadIdx.x / 32 * 32, 32, AT_WARP_BARRIER));
    }
  } while (release_fibers(0, thread_count, AT_BLOCK_BARRIER));
  return release_fibers(0, thread_count, DONE);
}

Status run_grid(const Launch& launch, void (*run_thread)(const void*)) {
  const unsigned block_count = launch.block_count, thread_count = launch.thread_count;
  if (!block_count || block_count >> 31 || !thread_count || thread_count % 32 ||
      thread_count > 1024 || launch.shared_bytes > MAX_SHARED_BYTES)
    return INVALID_LAUNCH;
  thread_function = run_thread, thread_argument = launch.argument;
  gridDim = {block_count, 1, 1}, blockDim = {thread_count, 1, 1};
  if (fibers.size() < thread_count) fibers.resize(thread_count);
  unsigned char* guard = shared_memory + launch.shared_bytes;
  std::memset(guard, POISON, GUARD_BYTES);
  for (unsigned i = 0; i < block_count; ++i) {
    blockIdx = {launch.is_reversed ? block_count - 1 - i : i, 0, 0};
    std::memset(shared_memory, POISON, launch.shared_bytes);
    if (!run_block(thread_count, launch.is_reversed)) return fibers.clear(), DIVERGED;
  }
  return std::count(guard, guard + GUARD_BYTES, POISON) == GUARD_BYTES ? OK : SHARED_MEMORY_OVERRUN;
}

unsigned shuffle(unsigned value, int source_lane, int line) {
  return exchange({value}, line)[source_lane][0];
}

// The fragments of mma.m16n8k256 (b1) and mma.m16n8k32 (s8), from the PTX ISA's tables. For lane
// 4g + t, a0 and a2 are words t and t + 4 of row g, a1 and a3 those of row g + 8, and b0 and b1
// those of column g. It receives columns 2t and 2t + 1 of row g, and then of row g + 8.
template <class Multiply>
static void run_mma_m16n8(int* accumulators, const unsigned (&a)[4], unsigned b0, unsigned b1,
                          int line, Multiply multiply_vectors) {
  const Registers* lanes = exchange({a[0], a[1], a[2], a[3], b0, b1}, line);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  unsigned rows[2][8], columns[2][8];
  for (int i = 0; i < 2; ++i)
    for (int word = 0; word < 8; ++word) {
      rows[i][word] = lanes[4 * g + word % 4][i + word / 4 * 2];
      columns[i][word] = lanes[4 * (2 * t + i) + word % 4][4 + word / 4];
    }
  for (int output = 0; output < 4; ++output)
    accumulators[output] += multiply_vectors(rows[output / 2], columns[output % 2]);
}

// In wgmma.m64nNk256, each warp's A fragment is that of mma.m16n8k256.
void start_wgmma(int* accumulators, int count, const unsigned (&a)[4], unsigned descriptor_low,
                 unsigned descriptor_high, bool keep_accumulators, int line) {
  const Registers* quad = exchange({a[0], a[1], a[2], a[3]}, line) + threadIdx.x % 32 / 4 * 4;
  PendingWgmma wgmma = {accumulators,   count,           {},
                        descriptor_low, descriptor_high, keep_accumulators};
  for (int row = 0; row < 2; ++row)
    for (int word = 0; word < 8; ++word) wgmma.rows[row][word] = quad[word % 4][row + word / 4 * 2];
  current_fiber->pending_wgmmas.push_back(wgmma);
}

void finish_copies(int pending_group_count) {
  auto& copies = current_fiber->pending_copies;
  const int end_group = current_fiber->copy_group_count - pending_group_count;
  for (; !copies.empty() && copies.front().group_index < end_group; copies.pop_front())
    *copies.front().target = *copies.front().source;
}

}  // namespace emulator

using namespace emulator;

void* get_shared_memory() { return shared_memory; }
void __syncthreads(int line) { wait_at(AT_BLOCK_BARRIER, line); }

// A cp.async may land at any time until it is waited for. Here it poisons its target at once, and
// lands at the last moment.
void copy_async(uint4* target, const uint4* source) {
  std::memset(target, POISON, sizeof *target);
  current_fiber->pending_copies.push_back({target, source, current_fiber->copy_group_count});
}

void commit_copies() { ++current_fiber->copy_group_count; }

bool __any_sync(unsigned, bool vote, int line) {
  const Registers* lanes = exchange({vote}, line);
  return std::any_of(lanes, lanes + 32, [](const Registers& lane) { return lane[0]; });
}

void mma_and_popcount(int* accumulators, const unsigned (&a)[4], unsigned b0, unsigned b1,
                      int line) {
  run_mma_m16n8(accumulators, a, b0, b1, line, [](const unsigned* row, const unsigned* column) {
    int sum = 0;
    for (int word = 0; word < 8; ++word) sum += __popc(row[word] & column[word]);
    return sum;
  });
}

void mma_int8(int* accumulators, const unsigned (&a)[4], unsigned b0, unsigned b1, int line) {
  run_mma_m16n8(accumulators, a, b0, b1, line, [](const unsigned* row, const unsigned* column) {
    int sum = 0;
#pragma GCC unroll 1  // Rolled, the loop is vectorised.
    for (int i = 0; i < 32; ++i)
      sum += ((const signed char*)row)[i] * ((const signed char*)column)[i];
    return sum;
  });
}

// In mma.m8n8k128, lane 4g + t holds word t of row g and of column g. It receives columns 2t and
// 2t + 1 of row g.
void mma_xor_popcount(int* accumulators, unsigned a, unsigned b, int line) {
  const Registers* lanes = exchange({a, b}, line);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int output = 0; output < 2; ++output)
    for (int word = 0; word < 4; ++word)
      accumulators[output] +=
          __popc(lanes[4 * g + word][0] ^ lanes[4 * (2 * t + output) + word][1]);
}

// A wgmma may run at any time until it is waited for. Here it runs at the last moment.
// A descriptor has three 14-bit fields that count 16 bytes. Without swizzling, they are the start,
// the offset between core matrices along K, and that along N. A core matrix is 8 columns of 16
// bytes.
void wait_for_wgmma() {
  for (const PendingWgmma& wgmma : current_fiber->pending_wgmmas) {
    const unsigned start = wgmma.descriptor_low & 0x3fff,
                   k_stride = wgmma.descriptor_low >> 16 & 0x3fff;
    for (int output = 0; output < wgmma.count; ++output) {
      const unsigned column_start =
          start + output / 4 * (wgmma.descriptor_high & 0x3fff) + threadIdx.x % 4 * 2 + output % 2;
      int sum = wgmma.keep_accumulators ? wgmma.accumulators[output] : 0;
      for (int word = 0; word < 8; ++word) {
        const auto* words =
            (const unsigned*)shared_memory + 4 * (column_start + word / 4 * k_stride);
        sum += __popc(wgmma.rows[output / 2 % 2][word] & words[word % 4]);
      }
      wgmma.accumulators[output] = sum;
    }
  }
  current_fiber->pending_wgmmas.clear();
}
