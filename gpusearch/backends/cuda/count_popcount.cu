// Counts without tensor cores. Each lane counts its words for all columns, and `end_pass` adds up
// the four lanes that share a row.
struct Counter : SynchronousCounter {
  ProbePlanes planes;
  int partial_disagreeing[PASS_COLUMNS][2], partial_overlap[PASS_COLUMNS][2];

  INLINE void begin_pass() { *this = {{}, planes}; }

  INLINE void add_chunk(const Operands (&operands)[2], u32 word_offset, bool) {
    const u32* ones = planes.ones + word_offset + threadIdx.x % 4;
    const u32* mask = planes.mask + word_offset + threadIdx.x % 4;
#pragma unroll
    for (int column = 0; column < PASS_COLUMNS; ++column)
#pragma unroll
      for (int i = 0; i < 2 * CHUNK_UNITS; ++i) {
        const Operands& rows = operands[i / 4];
        const int offset = i / 2 * UNIT_WORDS + 4 * column;
        const u32 joint_mask = rows.mask[i % 4] & mask[offset];
        partial_disagreeing[column][i % 2] +=
            __popc((rows.ones[i % 4] ^ ones[offset]) & joint_mask);
        partial_overlap[column][i % 2] += __popc(joint_mask);
      }
  }

  // Lane t of a quad receives the sum of value t over the quad.
  static INLINE int reduce_scatter(int value0, int value1, int value2, int value3) {
    const auto exchange = [](int lower, int upper, int distance) {
      const bool is_upper = threadIdx.x & distance;
      const int received = __shfl_xor_sync(FULL_WARP, is_upper ? lower : upper, distance);
      return received + (is_upper ? upper : lower);
    };
    const int even = exchange(value0, value2, 2), odd = exchange(value1, value3, 2);
    return exchange(even, odd, 1);
  }

  INLINE void end_pass() {
#pragma unroll
    for (int i = 0; i < ACCUMULATOR_COUNT; ++i) {
      const auto reduce = [=](const int (&partial)[PASS_COLUMNS][2]) {
        const int column = i / 4 * 8 + i % 2, r = i / 2 % 2;
        return reduce_scatter(partial[column][r], partial[column + 2][r], partial[column + 4][r],
                              partial[column + 6][r]);
      };
      disagreeing[i] = reduce(partial_disagreeing), overlap[i] = reduce(partial_overlap);
    }
  }
};
