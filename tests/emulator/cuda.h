// The CUDA built-ins that the kernels use, and the functions of instructions.cu, for a C++
// compiler. runtime.cpp has the scheduler and the warp-wide instructions. No standard header is
// included here, which keeps the build of each kernel short.
#pragma once
#define EMULATED
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct dim3 {
  unsigned x, y, z;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
enum Status { OK, INVALID_LAUNCH, DIVERGED, SHARED_MEMORY_OVERRUN };
struct Launch {
  unsigned block_count, thread_count, shared_bytes, is_reversed, argument_bytes;
  const void* argument;
};
Status run_grid(const Launch& launch, void (*run_thread)(const void* argument));
unsigned shuffle(unsigned value, int source_lane, int line);
void finish_copies(int pending_group_count);
void start_wgmma(int* accumulators, int count, const unsigned (&a)[4], unsigned descriptor_low,
                 unsigned descriptor_high, bool keep_accumulators, int line);

template <auto KERNEL, class Argument>
Status launch_kernel(const Launch& launch, void (*)(Argument)) {
  if (launch.argument_bytes != sizeof(Argument)) return INVALID_LAUNCH;
  return run_grid(launch, [](const void* value) { KERNEL(*static_cast<const Argument*>(value)); });
}
}  // namespace emulator

#define EXPORT(kernel)                                             \
  extern "C" int launch_##kernel(const emulator::Launch* launch) { \
    return emulator::launch_kernel<kernel>(*launch, kernel);       \
  }

template <class T>
T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}
inline double fmin(double a, double b) { return __builtin_fmin(a, b); }
inline double fmax(double a, double b) { return __builtin_fmax(a, b); }
inline double floor(double value) { return __builtin_floor(value); }
inline double ceil(double value) { return __builtin_ceil(value); }
inline float nextafterf(float from, float to) { return __builtin_nextafterf(from, to); }
inline uint4 __ldg(const uint4* address) { return *address; }
inline int __popc(unsigned word) { return __builtin_popcount(word); }
inline int __ffs(unsigned word) { return __builtin_ffs(word); }
inline float __int_as_float(int word) { return __builtin_bit_cast(float, word); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __fdiv_rn(float a, float b) { return a / b; }  // Built with -ffp-contract=off.
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline unsigned atomicAdd(unsigned* sum, unsigned term) { return (*sum += term) - term; }

// `line` identifies the call site, at which all participating threads must meet.
void __syncthreads(int line = __builtin_LINE());
bool __any_sync(unsigned, bool vote, int line = __builtin_LINE());

template <class T>
T __shfl_sync(unsigned, T value, int source_lane, int line = __builtin_LINE()) {
  const unsigned bits = __builtin_bit_cast(unsigned, value);
  return __builtin_bit_cast(T, emulator::shuffle(bits, source_lane, line));
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance, int line = __builtin_LINE()) {
  return __shfl_sync(0, value, threadIdx.x % 32 ^ distance, line);
}

void* get_shared_memory();
inline uint4 load_vector(const uint4* address) { return *address; }
inline int copy_opaquely(int value) { return value; }
inline void split_word(unsigned code, unsigned mask, unsigned& ones, unsigned& zeros,
                       unsigned& mask_copy) {
  ones = code & mask, zeros = ~code & mask, mask_copy = mask;
}

void mma_and_popcount(int* accumulators, const unsigned (&a)[4], unsigned b0, unsigned b1,
                      int line = __builtin_LINE());
void mma_xor_popcount(int* accumulators, unsigned a, unsigned b, int line = __builtin_LINE());
void mma_int8(int* accumulators, const unsigned (&a)[4], unsigned b0, unsigned b1,
              int line = __builtin_LINE());

void copy_async(uint4* target, const uint4* source);
void commit_copies();
template <int PENDING_COUNT>
void wait_for_copies() {
  emulator::finish_copies(PENDING_COUNT);
}

inline void fence_async_proxy() {}
inline void fence_wgmma() {}
inline void commit_wgmma() {}
void wait_for_wgmma();
template <int COUNT>
void fence_accumulators(int (&)[COUNT]) {}

inline unsigned get_shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - static_cast<const char*>(get_shared_memory());
}

template <int COUNT>
void issue_wgmma(int (&accumulators)[COUNT], const unsigned (&a)[4], unsigned descriptor_low,
                 unsigned descriptor_high, int keep_accumulators, int line = __builtin_LINE()) {
  emulator::start_wgmma(accumulators, COUNT, a, descriptor_low, descriptor_high, keep_accumulators,
                        line);
}
