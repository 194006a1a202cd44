// From a tile's counts to hits.

// Matcher.gates: every comparison within a probe's limit has a margin of at least `min_margin`.
struct Prefilter {
  int slope, min_margin;

  INLINE int get_margin(int disagreeing_bits, int overlap_bits) const {
    return slope * overlap_bits - PREFILTER_SCALE * disagreeing_bits;
  }

  // The same test. It shares no subexpression with `get_margin`, because the compiler would hold
  // such values in registers for every accumulator, and spill.
  INLINE bool accepts(int disagreeing_bits, int overlap_bits) const {
    static_assert(PREFILTER_SCALE == 1 << 10);
    return (slope * overlap_bits - min_margin) >> 10 >= disagreeing_bits;
  }
};

INLINE Prefilter make_prefilter(const Job& job, u32 probe) {
  // A template has at most 2^20 bits, which bounds the margins.
  constexpr int REJECT_ALL = 1 << 30, ACCEPT_ALL = -REJECT_ALL;
  if (probe >= job.request.probe_count) return {0, REJECT_ALL};
  if (!job.request.limits) return {0, ACCEPT_ALL};
  const Matcher& matcher = job.matcher;
  const double limit = job.request.limits[probe];
  const double depth = matcher.pivot - matcher.score_tolerance - fmax(limit, -1e3);
  const double slope = ceil((matcher.pivot - depth * matcher.envelope_slope) * PREFILTER_SCALE);
  if (limit >= fmin((double)matcher.max_score, 1e3) || slope > PREFILTER_SCALE)
    return {0, ACCEPT_ALL};
  const double intercept = fmin(depth * matcher.envelope_lower, depth * matcher.envelope_upper);
  const double min_margin = fmin(floor(intercept * PREFILTER_SCALE), (double)REJECT_ALL);
  if (min_margin <= ACCEPT_ALL) return {0, ACCEPT_ALL};
  return {(int)fmax(slope, 0.0), (int)min_margin};
}

// Matcher.scores, bit for bit: the intrinsics keep the compiler from fusing two roundings into one.
INLINE float compute_score(const Matcher& matcher, int disagreeing_bits, int overlap_bits) {
  const float distance = __fdiv_rn((float)disagreeing_bits, (float)max(overlap_bits, 1));
  const float depth = __fmul_rn(__fsub_rn(matcher.pivot, distance), matcher.gains[overlap_bits]);
  const float score = __fsub_rn(matcher.pivot, depth);
  // Unlike fminf and fmaxf, comparisons preserve a NaN.
  return score < matcher.min_score   ? matcher.min_score
         : score > matcher.max_score ? matcher.max_score
                                     : score;
}

// The nearest shift of a pair so far.
struct Minimum {
  float score = POSITIVE_INFINITY;
  u32 shift_index = 0;  // In Matcher::shifts.
  int disagreeing_bits = 0, overlap_bits = 0;

  INLINE void update(const Minimum& other) {  // A NaN score never replaces another.
    if (other.score < score || (other.score == score && other.shift_index < shift_index))
      *this = other;
  }

  INLINE Minimum shuffle_xor(int distance) const {
    return {__shfl_xor_sync(FULL_WARP, score, distance),
            __shfl_xor_sync(FULL_WARP, shift_index, distance),
            __shfl_xor_sync(FULL_WARP, disagreeing_bits, distance),
            __shfl_xor_sync(FULL_WARP, overlap_bits, distance)};
  }
};

INLINE u32 get_shift_index(const Matcher& matcher, int position) {
  if (!IS_WRAPPED) return position;
  const int shift = matcher.max_shift - position;
  return shift < 0 ? -2 * shift - 1 : 2 * shift;
}

// A lane's columns belong to this many probes. It has two rows, and so twice as many pairs.
constexpr int LANE_PROBES = GROUP_SIZE == 1 ? 1 : 2;
constexpr int PAIR_COMPARISONS = 2 * BLOCK_COUNT / LANE_PROBES;  // In one lane and pass.
static_assert(PAIR_COMPARISONS <= 32);

// For the lane's row `r` and probe `p`, where comparison `j` is in the accumulators.
INLINE int get_accumulator_index(int r, int p, int j) {
  return LANE_PROBES == 1 ? j / 2 * 4 + 2 * r + j % 2 : 4 * j + 2 * r + p;
}

typedef Minimum Minima[2][LANE_PROBES];

struct Scorer {
  u32 first_probe;  // Of this lane.
  Prefilter prefilters[LANE_PROBES];
  Minima& minima;

  INLINE Scorer(const Job& job, u32 group, Minima& minima) : minima(minima) {
    first_probe = group * GROUP_SIZE + threadIdx.x % 4 * 2 % GROUP_SIZE;
#pragma unroll
    for (int p = 0; p < LANE_PROBES; ++p) prefilters[p] = make_prefilter(job, first_probe + p);
  }

  // Updates `minima`. Returns whether any comparison in the warp passed, which few tiles have.
  INLINE bool add_pass(const Matcher& matcher, const Counts& counts, int pass) {
    bool has_any_passed = false;
#pragma unroll
    for (int pair = 0; pair < 2 * LANE_PROBES; ++pair) {
      const int r = pair / LANE_PROBES, p = pair % LANE_PROBES;
      int max_margin = -0x7fffffff - 1;
#pragma unroll
      for (int j = 0; j < PAIR_COMPARISONS; ++j) {
        const int i = get_accumulator_index(r, p, j);
        max_margin =
            max(max_margin, prefilters[p].get_margin(counts.disagreeing[i], counts.overlap[i]));
      }
      has_any_passed |= max_margin >= prefilters[p].min_margin;
    }
    if (__builtin_expect(!__any_sync(FULL_WARP, has_any_passed), 1)) return false;

#pragma unroll
    for (int pair = 0; pair < 2 * LANE_PROBES; ++pair)
      score_pair(matcher, counts, pass, pair / LANE_PROBES, pair % LANE_PROBES);
    return true;
  }

  // The loop over the passing comparisons is rolled, which keeps the code small.
  INLINE void score_pair(const Matcher& matcher, const Counts& counts, int pass, int r, int p) {
    const Prefilter prefilter = {copy_opaquely(prefilters[p].slope), prefilters[p].min_margin};
    u32 passing_bits = 0;
#pragma unroll
    for (int j = 0; j < PAIR_COMPARISONS; ++j) {
      const int i = get_accumulator_index(r, p, j);
      if (prefilter.accepts(counts.disagreeing[i], counts.overlap[i])) passing_bits |= 1u << j;
    }
#pragma unroll 1
    for (; passing_bits; passing_bits &= passing_bits - 1) {
      const int passing_index = __ffs(passing_bits) - 1;
      int disagreeing_bits = 0, overlap_bits = 0;
#pragma unroll
      for (int j = 0; j < PAIR_COMPARISONS; ++j) {  // Registers have no run-time index.
        const int i = get_accumulator_index(r, p, j);
        if (j == passing_index)
          disagreeing_bits = counts.disagreeing[i], overlap_bits = counts.overlap[i];
      }
      const u32 i = get_accumulator_index(r, p, passing_index);
      const int position =
          (pass * PASS_COLUMNS + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2) / GROUP_SIZE;
      if (position >= matcher.shift_count) break;
      const float score = compute_score(matcher, disagreeing_bits, overlap_bits);
      minima[r][p].update(
          {score, get_shift_index(matcher, position), disagreeing_bits, overlap_bits});
    }
  }

  // Outputs the tile's pairs.
  INLINE void report_tile(const Job& job, u32 tile) {
    // The first lanes of a quad cover the group's probes. The others have the same pairs.
    constexpr int OWNER_LANES = GROUP_SIZE / LANE_PROBES;
    const Span& span = find_span(job.request, tile);
#pragma unroll
    for (int pair = 0; pair < 2 * LANE_PROBES; ++pair) {
      const int r = pair / LANE_PROBES, p = pair % LANE_PROBES;
      Minimum& minimum = minima[r][p];
#pragma unroll
      for (int distance = OWNER_LANES; distance < 4; distance *= 2)
        minimum.update(minimum.shuffle_xor(distance));
      const u32 row_index = (tile - span.first_tile) * TILE_ROWS + threadIdx.x % 32 / 4 + 8 * r;
      const bool is_owner = threadIdx.x % 4 < OWNER_LANES;
      if (is_owner && row_index < span.row_count && first_probe + p < job.request.probe_count)
        report_pair(job, minimum, first_probe + p, span, row_index);
    }
  }

  INLINE void begin_tile() {
#pragma unroll
    for (int pair = 0; pair < 2 * LANE_PROBES; ++pair)
      minima[pair / LANE_PROBES][pair % LANE_PROBES] = {};
  }

  static INLINE void report_pair(const Job& job, const Minimum& minimum, u32 probe,
                                 const Span& span, u32 row_index) {
    const Request& request = job.request;
    const u32 row = span.first_row + row_index;
    const bool is_comparable = minimum.overlap_bits > 0;
    const Hit hit = {probe,
                     row,
                     minimum.score,
                     minimum.disagreeing_bits,
                     minimum.overlap_bits,
                     job.matcher.shifts[minimum.shift_index]};
    if (request.mode == WRITE_MATRIX) {
      request.hits[(u64)probe * span.row_count + row_index] = is_comparable ? hit : Hit{};
    } else if (is_comparable && request.mode == ADD_TO_HISTOGRAM) {
      const u32 overlap_bin =
          min(hit.overlap_bits / request.overlap_step, request.overlap_count - 1);
      const u64 histogram_row = (u64)probe * request.overlap_count + overlap_bin;
      const u32 score_bin = count_values_below(request.edges, request.edge_count, hit.score);
      atomicAdd(request.counts + histogram_row * (request.edge_count + 1) + score_bin, 1u);
    } else if (is_comparable && hit.score <= request.limits[probe]) {
      const u32 deleted_index =
          count_values_below(request.deleted_rows, request.deleted_count, row);
      if (deleted_index < request.deleted_count && request.deleted_rows[deleted_index] == row)
        return;
      const u32 list = request.mode == APPEND_BY_PROBE ? probe : 0;
      // Counting stops soon after an overflow, so that the 32-bit count cannot wrap around.
      if (*(volatile u32*)(request.counts + list) > request.capacity) return;
      const u32 index = atomicAdd(request.counts + list, 1u);
      if (index < request.capacity) request.hits[(u64)list * request.capacity + index] = hit;
    }
  }
};
