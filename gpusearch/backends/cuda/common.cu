// Types that all kernels share. kernels.py prepends the macros and this file to each source.
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__
#define POSITIVE_INFINITY __int_as_float(0x7f800000)

constexpr u32 FULL_WARP = ~0u;

// The dtype HIT in contract.py.
struct Hit {
  u32 probe, row;
  float score;
  int disagreeing_bits, overlap_bits, shift;
};

// A binary search of `ascending`. It is written as a rolled loop to keep register use low.
template <class T>
INLINE u32 count_values_below(const T* ascending, u32 length, T value) {
  u32 lower_bound = 0;
#pragma unroll 1
  for (u32 upper_bound = length; lower_bound < upper_bound;) {
    const u32 middle = lower_bound + (upper_bound - lower_bound) / 2;
    if (ascending[middle] < value) lower_bound = middle + 1;
    else upper_bound = middle;
  }
  return lower_bound;
}
