// Counts by 8-bit products, for GPUs that only emulate one-bit products (Blackwell).
//
// Bits are widened in registers to -1, 0 (masked) and +1. The product of those is the agreeing bits
// less the disagreeing bits, which `disagreeing` holds until `end_pass`.
struct WidenedBits {
  u32 signs, mask;

  // Takes bit `bit_index` of each of the four bytes.
  INLINE WidenedBits(u32 ones_word, u32 mask_word, int bit_index) {
    mask = mask_word >> bit_index & 0x01010101;
    signs = mask + (ones_word >> bit_index & 0x01010101) * 254;
  }
};

struct Counter : SynchronousCounter {
  ProbePlanes planes;

  INLINE void begin_pass() { static_cast<Counts&>(*this) = {}; }

  INLINE void add_chunk(const Operands (&operands)[2], u32 word_offset, bool) {
    // Volatile keeps the loads in the loop. Hoisted, their values would not fit the registers.
    const volatile u32* ones = planes.ones + word_offset + threadIdx.x % 32;
    const volatile u32* mask = planes.mask + word_offset + threadIdx.x % 32;
#pragma unroll 1
    for (int bit_index = 0; bit_index < 8; ++bit_index) {
      u32 row_signs[2][4], row_masks[2][4];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const WidenedBits bits(operands[i / 4].ones[i % 4], operands[i / 4].mask[i % 4], bit_index);
        row_signs[i / 4][i % 4] = bits.signs, row_masks[i / 4][i % 4] = bits.mask;
      }
      // In a wrapped probe, the second step of one block can be the first step of a later block.
      constexpr int STEP_WORDS = 2 * UNIT_WORDS;
      constexpr int BLOCK_LAG = STEP_WORDS % BLOCK_WORDS ? -1 : STEP_WORDS / BLOCK_WORDS;
      constexpr bool IS_SHARED = 0 < BLOCK_LAG && BLOCK_LAG < BLOCK_COUNT;
#pragma unroll
      for (int i = 0; i < (IS_SHARED ? BLOCK_COUNT + BLOCK_LAG : 2 * BLOCK_COUNT); ++i) {
        const int lower = IS_SHARED ? i * BLOCK_WORDS
                                    : i / BLOCK_COUNT * STEP_WORDS + i % BLOCK_COUNT * BLOCK_WORDS;
        const WidenedBits b0(ones[lower], mask[lower], bit_index);
        const WidenedBits b1(ones[lower + UNIT_WORDS], mask[lower + UNIT_WORDS], bit_index);
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          const int block = i - step * (IS_SHARED ? BLOCK_LAG : BLOCK_COUNT);
          if (block < 0 || block >= BLOCK_COUNT) continue;
          mma_int8(disagreeing + 4 * block, row_signs[step], b0.signs, b1.signs);
          mma_int8(overlap + 4 * block, row_masks[step], b0.mask, b1.mask);
        }
      }
    }
  }

  INLINE void end_pass() {
#pragma unroll
    for (int i = 0; i < ACCUMULATOR_COUNT; ++i) disagreeing[i] = (overlap[i] - disagreeing[i]) >> 1;
  }
};
