// The loop of the scan kernels. The probes stay in shared memory, and rows are loaded to registers.

// Loads PREFETCH_DEPTH chunks at a time, one iteration ahead of their use.
struct RowLoader {
  RowCursor cursor;
  uint4 codes[PREFETCH_DEPTH][2], masks[PREFETCH_DEPTH][2];

  INLINE void load_chunks(const Job& job) {
    cursor.wrap_around(job);
#pragma unroll
    for (int i = 0; i < PREFETCH_DEPTH; ++i)
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const uint4* address = cursor.get_code_address(r) + i * CHUNK_VECTORS;
        codes[i][r] = load_vector(address);
        masks[i][r] = load_vector(address + RowCursor::MASK_OFFSET);
      }
    cursor.chunk += PREFETCH_DEPTH;
  }

  // Call this last in a loop body. ptxas moves loads to the end of their basic block, so loads
  // that are written earlier hide no latency.
  INLINE void split_and_load(const Job& job, Operands (&operands)[PREFETCH_DEPTH][2]) {
#pragma unroll
    for (int i = 0; i < 2 * PREFETCH_DEPTH; ++i)
      operands[i / 2][i % 2] = split_step(codes[i / 2], masks[i / 2], i % 2);
    load_chunks(job);
  }
};

// Returns the planes of `group_count` groups from `first_group` on. All threads must call it.
INLINE const u32* stage_probe_planes(const Job& job, u32 first_group, u32 group_count) {
  const u32 group_words = 3 * job.matcher.plane_words;
  const u32* planes = job.request.probe_planes + (u64)first_group * group_words;
  if (!USES_SHARED_MEMORY) return planes;
  uint4* shared_planes = static_cast<uint4*>(get_shared_memory());
#pragma unroll 4
  for (u32 i = threadIdx.x; i < group_count * group_words / 4; i += THREAD_COUNT)
    shared_planes[i] = __ldg(reinterpret_cast<const uint4*>(planes) + i);
  Counter::fence_probe_planes();
  __syncthreads();
  return reinterpret_cast<const u32*>(shared_planes);
}

extern "C" __global__ void __launch_bounds__(THREAD_COUNT, MIN_RESIDENT_BLOCKS)
    scan(const Job job) {
  const Matcher& matcher = job.matcher;
  const Assignment assignment(job.launch);
  RowLoader loader = {RowCursor(job, assignment)};
  loader.load_chunks(job);
  const u32* planes = stage_probe_planes(job, assignment.first_group, job.launch.block_groups);
  planes += assignment.group_index * 3 * matcher.plane_words;

  Counter counter;
  counter.planes = {planes, planes + matcher.plane_words, planes + 2 * matcher.plane_words};
  Minima minima;
  Scorer scorer(job, assignment.first_group + assignment.group_index, minima);
  Operands operands[PREFETCH_DEPTH][2];
  loader.split_and_load(job, operands);
#pragma unroll 1
  for (u32 step_tile = assignment.begin_tile; step_tile < assignment.end_tile;
       step_tile += assignment.group_warps) {
    bool has_candidates = false;
    scorer.begin_tile();
#pragma unroll 1
    for (int pass = 0; pass < (HAS_MANY_PASSES ? matcher.pass_count : 1); ++pass) {
      u32 word_offset = pass * matcher.pass_words;
      int segment_end = matcher.segment_chunks;
      counter.begin_pass();
#pragma unroll 1
      for (int chunk = 0; chunk < matcher.chunk_count; chunk += PREFETCH_DEPTH) {
        counter.begin_iteration();
#pragma unroll
        for (int i = 0; i < PREFETCH_DEPTH; ++i)
          counter.add_chunk(operands[i], word_offset + i * CHUNK_WORDS, chunk + i == 0);
        counter.end_iteration();
        word_offset += PREFETCH_DEPTH * CHUNK_WORDS;
        if (chunk + PREFETCH_DEPTH == segment_end)
          word_offset += matcher.segment_gap_words, segment_end += matcher.segment_chunks;
        loader.split_and_load(job, operands);
      }
      counter.end_pass();
      has_candidates |= scorer.add_pass(matcher, counter, pass);
    }
    const u32 tile = step_tile + assignment.group_warp_index;
    if (has_candidates && tile < assignment.end_tile) scorer.report_tile(job, tile);
  }
}
