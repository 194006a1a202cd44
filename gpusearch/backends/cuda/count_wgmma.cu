// Counts by one-bit AND products, with Hopper's wgmma. Four warps multiply their tiles, from
// registers, by all columns, which the tensor cores read from shared memory.
//
// The B operand is unswizzled: a core matrix is one unit of 8 columns, 128 contiguous bytes. In a
// wrapped probe, the core matrices overlap.
static_assert(USES_SHARED_MEMORY && THREAD_COUNT % 128 == 0);

struct Counter : Counts {
  ProbePlanes planes;

  static INLINE void fence_probe_planes() { fence_async_proxy(); }
  INLINE void begin_pass() {}
  INLINE void begin_iteration() { fence_wgmma(); }

  INLINE void add_chunk(const Operands (&operands)[2], u32 word_offset, bool is_first_chunk) {
    add_step(operands[0], word_offset, is_first_chunk);
    add_step(operands[1], word_offset + 2 * UNIT_WORDS, false);
  }

  INLINE void add_step(const Operands& operands, u32 word_offset, bool is_first_step) {
    const auto multiply = [=](int (&accumulators)[ACCUMULATOR_COUNT], const u32(&rows)[4],
                              const u32* plane, bool keep_accumulators) {
      // The fields count 16 bytes: the start, the stride between units, and that between blocks.
      const u32 start = get_shared_address(plane) / 16 + word_offset / 4;
      const u32 descriptor_low = start + (UNIT_WORDS / 4 << 16);
      issue_wgmma(accumulators, rows, descriptor_low, BLOCK_WORDS / 4, keep_accumulators);
    };
    multiply(disagreeing, operands.ones, planes.zeros, !is_first_step);
    multiply(overlap, operands.mask, planes.mask, !is_first_step);
    multiply(disagreeing, operands.zeros, planes.ones, true);
  }

  // The operands are overwritten next. Another warpgroup uses the tensor cores meanwhile.
  INLINE void end_iteration() { commit_wgmma(), wait_for_wgmma(); }
  INLINE void end_pass() { fence_accumulators(disagreeing), fence_accumulators(overlap); }
};
