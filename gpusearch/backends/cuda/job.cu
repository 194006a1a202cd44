// The arguments of a scan, and the shapes that all its parts share.
//
// A scan is a matrix product. Its rows are gallery templates, 16 to a warp: a tile. Its columns are
// a group of GROUP_SIZE probes at consecutive shift positions, with the probe varying fastest. A
// pass covers BLOCK_COUNT blocks of 8 columns. The inner dimension is in units of 128 bits, and a
// chunk is 4 units.
//
// Lane 4 * g + t holds word t of each unit, for rows g and g + 8 and for column g of each block.
// Its accumulator 4 * block + 2 * r + c is for row g + 8 * r and column 8 * block + 2 * t + c.
constexpr int TILE_ROWS = 16, CHUNK_UNITS = 4, CHUNK_VECTORS = 8;
[[maybe_unused]] constexpr int BLOCK_WORDS = 32;
constexpr int PASS_COLUMNS = 8 * BLOCK_COUNT, ACCUMULATOR_COUNT = 4 * BLOCK_COUNT;

// In a wrapped probe, the next unit is also the next shift position, so the columns overlap.
constexpr int UNIT_WORDS = 4 * (IS_WRAPPED ? GROUP_SIZE : PASS_COLUMNS);
constexpr int CHUNK_WORDS = CHUNK_UNITS * UNIT_WORDS;

// Consecutive row numbers. Their data are contiguous, or each row has an entry in `row_addresses`.
struct Span {
  const uint4* rows;
  const uint4* const* row_addresses;
  u32 row_count, first_row, first_tile, end_tile;
};

// Constants of a matcher and a kernel. program.py packs `Matcher` and `Launch`, and scan.py
// `Request`.
struct Matcher {
  const float* gains;  // By overlap. NaN marks an overlap that is too small.
  const int* shifts;   // In the order that breaks ties.
  double score_tolerance, envelope_slope, envelope_lower, envelope_upper;  // As in Matcher.gates.
  float pivot, min_score, max_score;
  int shift_count, max_shift, chunk_count, segment_chunks, pass_count;
  u32 plane_words, pass_words, segment_gap_words, padding;
};

enum Mode : u32 { APPEND_TO_ONE_LIST, APPEND_BY_PROBE, WRITE_MATRIX, ADD_TO_HISTOGRAM };

struct Request {
  const u32* probe_planes;  // (group count, ones, zeros and mask, plane_words)
  const Span* spans;
  const float* limits;  // By probe.
  const u32* deleted_rows;
  const float* edges;  // Of the histogram, as in bins.py.
  u32* counts;  // The length of each list, which continues past `capacity`, or the histogram.
  Hit* hits;    // (list count, capacity), or (probe_count, row count) for a matrix.
  u32 probe_count, span_count, deleted_count, edge_count, overlap_step, overlap_count, capacity;
  Mode mode;
};

struct Launch {
  u32 begin_tile, end_tile;
  u32 block_groups, group_warps;  // Probe groups in a thread block, and warps for each.
  // The tiles are divided into ranges, each with `range_blocks` thread blocks and `range_steps`
  // steps. The first `long_range_count` ranges have one more step.
  u32 range_blocks, range_steps, long_range_count, padding;
};

struct Job {
  Matcher matcher;
  Request request;
  Launch launch;
};

INLINE const Span& find_span(const Request& request, u32 tile) {
  u32 lower_bound = 0;
#pragma unroll 1
  for (u32 upper_bound = request.span_count - 1; lower_bound < upper_bound;) {
    const u32 middle = (lower_bound + upper_bound) / 2;
    if (request.spans[middle].end_tile <= tile) lower_bound = middle + 1;
    else upper_bound = middle;
  }
  return request.spans[lower_bound];
}

// A lane's part of two units of a tile: {row g, row g + 8} of the first, then of the second.
struct Operands {
  u32 ones[4], zeros[4], mask[4];
};

// A group's planes. Word t of column c at a unit is at UNIT_WORDS * unit + 4 * c + t.
struct ProbePlanes {
  const u32 *ones, *zeros, *mask;
};

struct Counts {
  int disagreeing[ACCUMULATOR_COUNT], overlap[ACCUMULATOR_COUNT];
};

INLINE int sum_over_quad(int value) {
  value += __shfl_xor_sync(FULL_WARP, value, 1);
  return value + __shfl_xor_sync(FULL_WARP, value, 2);
}

// Each count_*.cu file defines a `Counter`. For each pass over a tile, the scan calls `begin_pass`;
// then for each iteration `begin_iteration`, `add_chunk` PREFETCH_DEPTH times and `end_iteration`;
// then `end_pass`, after which the Counts hold the result.
struct SynchronousCounter : Counts {
  static INLINE void fence_probe_planes() {}
  INLINE void begin_iteration() {}
  INLINE void end_iteration() {}
};
