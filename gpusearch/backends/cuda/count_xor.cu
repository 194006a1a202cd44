// Counts by one-bit XOR products, the only ones on Turing (compute capability 7.5).
//
// popcount(a & b) = (popcount(a) + popcount(b) - popcount(a ^ b)) / 2. For the overlap, and for the
// two disagreement products together, popcount(a) + popcount(b) is the two masks' set bits.
struct Counter : SynchronousCounter {
  // A wrapped probe has the same number of usable bits at every shift.
  static constexpr int TOTAL_COUNT = IS_WRAPPED ? 1 : BLOCK_COUNT;
  ProbePlanes planes;
  int row_totals[2], column_totals[TOTAL_COUNT];

  INLINE void begin_pass() { *this = {{}, planes}; }

  INLINE void add_chunk(const Operands (&operands)[2], u32 word_offset, bool) {
    const u32 lane_offset = word_offset + threadIdx.x % 32;
#pragma unroll
    for (int unit = 0; unit < CHUNK_UNITS; ++unit) {
      const Operands& rows = operands[unit / 2];
#pragma unroll
      for (int r = 0; r < 2; ++r) row_totals[r] += __popc(rows.mask[unit % 2 * 2 + r]);
#pragma unroll
      for (int block = 0; block < BLOCK_COUNT; ++block) {
        const int offset = unit * UNIT_WORDS + block * BLOCK_WORDS;
        const u32 ones = (planes.ones + lane_offset)[offset];
        const u32 zeros = (planes.zeros + lane_offset)[offset];
        if (block < TOTAL_COUNT) column_totals[block] += __popc(ones | zeros);
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          const int index = unit % 2 * 2 + r, output = 4 * block + 2 * r;
          mma_xor_popcount(disagreeing + output, rows.ones[index], zeros);
          mma_xor_popcount(overlap + output, rows.mask[index], ones | zeros);
          mma_xor_popcount(disagreeing + output, rows.zeros[index], ones);
        }
      }
    }
  }

  INLINE void end_pass() {
    const int usable_row_bits[2] = {sum_over_quad(row_totals[0]), sum_over_quad(row_totals[1])};
    int usable_column_bits[2];
#pragma unroll
    for (int block = 0; block < BLOCK_COUNT; ++block) {
      if (block < TOTAL_COUNT) {
        const int total = sum_over_quad(column_totals[block]);
#pragma unroll
        for (int c = 0; c < 2; ++c)
          usable_column_bits[c] = __shfl_sync(FULL_WARP, total, 4 * (threadIdx.x % 4 * 2 + c));
      }
#pragma unroll
      for (int i = 4 * block; i < 4 * block + 4; ++i) {
        const int usable_bits = usable_row_bits[i / 2 % 2] + usable_column_bits[i % 2];
        disagreeing[i] = (usable_bits - disagreeing[i]) >> 1;
        overlap[i] = (usable_bits - overlap[i]) >> 1;
      }
    }
  }
};
