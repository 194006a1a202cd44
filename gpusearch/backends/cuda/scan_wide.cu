// The loop of the kernel `wide`. Rows and all rotations of the probes pass through a ring of stages
// in shared memory, a chunk at a time. That takes any layout, but reads the rotations from the L2
// cache again for every step.
static_assert(!IS_WRAPPED);
constexpr int PLANE_VECTORS = CHUNK_WORDS / 4;
// Of the other two stages, one is current, and one's last products may still be running.
constexpr int PREFETCH_STAGES = STAGE_COUNT - 2;

struct Stage {
  uint4 planes[3 * PLANE_VECTORS];
  uint4 codes[2][THREAD_COUNT], masks[2][THREAD_COUNT];  // Each thread reads what it copied.
};

struct SharedState {
  Stage stages[STAGE_COUNT];
  Minima minima[THREAD_COUNT];  // The accumulators leave no registers for these.
};
static_assert(sizeof(SharedState) == WIDE_SHARED_BYTES);

INLINE void start_stage_copies(const Job& job, u32 group, RowCursor& cursor, Stage& stage) {
  const Matcher& matcher = job.matcher;
  cursor.wrap_around(job);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    copy_async(&stage.codes[r][threadIdx.x], cursor.get_code_address(r));
    copy_async(&stage.masks[r][threadIdx.x], cursor.get_code_address(r) + RowCursor::MASK_OFFSET);
  }
  const u32* chunk_words = job.request.probe_planes + (u64)group * 3 * matcher.plane_words +
                           cursor.pass * matcher.pass_words + cursor.chunk * CHUNK_WORDS;
  // Each warpgroup copies one plane.
  static_assert(THREAD_COUNT == 3 * 128);
  const u32 plane = threadIdx.x / 128, first_index = threadIdx.x % 128;
  const uint4* source = reinterpret_cast<const uint4*>(chunk_words + plane * matcher.plane_words);
#pragma unroll
  for (u32 i = 0; i < PLANE_VECTORS; i += 128)
    if (i + first_index < PLANE_VECTORS)
      copy_async(&stage.planes[plane * PLANE_VECTORS + i + first_index], source + i + first_index);
  commit_copies();
  ++cursor.chunk;
}

extern "C" __global__ void __launch_bounds__(THREAD_COUNT, 1) scan(const Job job) {
  const Matcher& matcher = job.matcher;
  const Assignment assignment(job.launch);
  SharedState& state = *static_cast<SharedState*>(get_shared_memory());
  RowCursor cursor(job, assignment);
#pragma unroll 1
  for (int index = 0; index < PREFETCH_STAGES; ++index)
    start_stage_copies(job, assignment.first_group, cursor, state.stages[index]);

  Counter counter;
  Scorer scorer(job, assignment.first_group, state.minima[threadIdx.x]);
  u32 stage_index = 0;
#pragma unroll 1
  for (u32 step_tile = assignment.begin_tile; step_tile < assignment.end_tile;
       step_tile += assignment.group_warps) {
    scorer.begin_tile();
    static_cast<Counts&>(counter) = {};  // This frees their registers for `report_tile`.
#pragma unroll 1
    for (int pass = 0; pass < (HAS_MANY_PASSES ? matcher.pass_count : 1); ++pass) {
#pragma unroll 1
      for (int chunk = 0; chunk < matcher.chunk_count; ++chunk, ++stage_index) {
        wait_for_copies<PREFETCH_STAGES - 1>();
        fence_async_proxy();
        __syncthreads();
        const Stage& stage = state.stages[stage_index % STAGE_COUNT];
        const u32* planes = reinterpret_cast<const u32*>(stage.planes);
        counter.planes = {planes, planes + CHUNK_WORDS, planes + 2 * CHUNK_WORDS};
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          wait_for_wgmma();  // The last products still read the operands' registers.
          const uint4 codes[2] = {stage.codes[0][threadIdx.x], stage.codes[1][threadIdx.x]};
          const uint4 masks[2] = {stage.masks[0][threadIdx.x], stage.masks[1][threadIdx.x]};
          const Operands operands = split_step(codes, masks, step);
          fence_wgmma();
          counter.add_step(operands, 2 * step * UNIT_WORDS, step == 0 && chunk == 0);
          commit_wgmma();
          if (step > 0) continue;
          Stage& free_stage = state.stages[(stage_index + PREFETCH_STAGES) % STAGE_COUNT];
          start_stage_copies(job, assignment.first_group, cursor, free_stage);
        }
      }
      wait_for_wgmma();
      counter.end_pass();
      scorer.add_pass(matcher, counter, pass);
    }
    const u32 tile = step_tile + assignment.group_warp_index;
    if (tile < assignment.end_tile) scorer.report_tile(job, tile);
  }
  wait_for_copies<0>();  // Copies past the end must complete before the shared memory is released.
}
