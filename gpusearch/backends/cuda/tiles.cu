// Which probes and tiles a warp takes, and where its rows are.

// Consecutive thread blocks take the same rows with different probes, and so share them in the L2
// cache. A step is one tile for each warp of a probe group.
struct Assignment {
  u32 first_group, group_index;  // The thread block's first group, and the warp's among its groups.
  u32 group_warps, group_warp_index;
  u32 begin_tile, end_tile;  // Of the thread block.

  INLINE explicit Assignment(const Launch& launch) {
    // A shuffle proves to the compiler that a value is uniform, which keeps it out of registers.
    const auto make_uniform = [](u32 value) { return __shfl_sync(FULL_WARP, value, 0); };
    const u32 range = make_uniform(blockIdx.x / launch.range_blocks);
    first_group = (blockIdx.x - range * launch.range_blocks) * launch.block_groups;
    group_warps = launch.group_warps;
    group_index = make_uniform(threadIdx.x / 32 / group_warps);
    group_warp_index = make_uniform(threadIdx.x / 32 - group_index * group_warps);
    const auto get_first_tile = [&](u32 index) {
      const u32 step = index * launch.range_steps + min(index, launch.long_range_count);
      return launch.begin_tile + step * group_warps;
    };
    begin_tile = get_first_tile(range), end_tile = min(get_first_tile(range + 1), launch.end_tile);
  }
};

// Walks through the chunks of every pass over every tile of a warp. Rows and tiles past the end
// repeat the last, because every lane must reach every product.
struct RowCursor {
  u32 tile, tile_stride, last_tile;
  u32 contiguous_end_tile;  // Below it, the next tile's rows are at a constant offset.
  int chunk = 0, pass = 0;
  const uint4* rows[2];

  INLINE RowCursor(const Job& job, const Assignment& assignment)
      : tile(assignment.begin_tile + assignment.group_warp_index),
        tile_stride(assignment.group_warps),
        last_tile(assignment.end_tile - 1) {
    locate_rows(job);
  }

  // The lane's vector of row g + 8 * r. Its mask is MASK_OFFSET vectors further.
  static constexpr int MASK_OFFSET = CHUNK_VECTORS / 2;
  INLINE const uint4* get_code_address(int r) const { return rows[r] + chunk * CHUNK_VECTORS; }

  // Call this before reading at `chunk`.
  INLINE void wrap_around(const Job& job) {
    if (chunk != job.matcher.chunk_count) return;
    chunk = 0;
    if (HAS_MANY_PASSES && ++pass < job.matcher.pass_count) return;
    pass = 0, tile += tile_stride;
    if (tile >= contiguous_end_tile) return locate_rows(job);
    const u32 offset = tile_stride * TILE_ROWS * job.matcher.chunk_count * CHUNK_VECTORS;
    rows[0] += offset, rows[1] += offset;
  }

  INLINE void locate_rows(const Job& job) {
    const u32 valid_tile = min(tile, last_tile);
    const Span& span = find_span(job.request, valid_tile);
    const u32 first_index = (valid_tile - span.first_tile) * TILE_ROWS + threadIdx.x % 32 / 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const u32 index = min(first_index + 8 * r, span.row_count - 1);
      const u64 offset = (u64)index * (job.matcher.chunk_count * CHUNK_VECTORS);
      const uint4* row = span.row_addresses ? span.row_addresses[index] : span.rows + offset;
      rows[r] = row + threadIdx.x % 4;
    }
    const u32 full_end_tile = min(span.first_tile + span.row_count / TILE_ROWS, last_tile + 1);
    contiguous_end_tile = span.row_addresses ? 0 : full_end_tile;
  }
};

// Splits units 2 * step and 2 * step + 1 of a chunk of rows g and g + 8.
INLINE Operands split_step(const uint4 (&codes)[2], const uint4 (&masks)[2], int step) {
  Operands operands;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto get_word = [=](const uint4& vector) {
      return step ? (i < 2 ? vector.z : vector.w) : (i < 2 ? vector.x : vector.y);
    };
    split_word(get_word(codes[i % 2]), get_word(masks[i % 2]), operands.ones[i], operands.zeros[i],
               operands.mask[i]);
  }
  return operands;
}
