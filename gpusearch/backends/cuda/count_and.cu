// Counts by one-bit AND products, with mma.sync. Native on compute capabilities 8.0 to 9.0.
struct Counter : SynchronousCounter {
  ProbePlanes planes;

  INLINE void begin_pass() { static_cast<Counts&>(*this) = {}; }
  INLINE void end_pass() {}

  INLINE void add_chunk(const Operands (&operands)[2], u32 word_offset, bool) {
#pragma unroll
    for (int step = 0; step < 2; ++step)
#pragma unroll
      for (int block = 0; block < BLOCK_COUNT; ++block) {
        const int lower = 2 * step * UNIT_WORDS + block * BLOCK_WORDS, upper = lower + UNIT_WORDS;
        const auto multiply = [&](int* accumulators, const u32(&rows)[4], const u32* plane) {
          const u32* words = plane + word_offset + threadIdx.x % 32;
          mma_and_popcount(accumulators + 4 * block, rows, words[lower], words[upper]);
        };
        multiply(disagreeing, operands[step].ones, planes.zeros);
        multiply(overlap, operands[step].mask, planes.mask);
        multiply(disagreeing, operands[step].zeros, planes.ones);
      }
  }
};
