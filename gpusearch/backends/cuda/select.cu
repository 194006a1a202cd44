// Reduces each probe's list of hits to its k nearest, sorted by score and row. A block takes a
// probe.
constexpr int BIN_COUNT = 256;  // Also the number of threads.

struct Selection {
  Hit* lists;       // (probe count, capacity). The selected hits replace the start of each list.
  u32* hit_counts;  // (probe count)
  float* limits;    // (probe count). Tightened for the next scan.
  // (probe count, k). Unused entries have 0 `overlap_bits`. A list that overflowed has -1 in all.
  Hit* results;
  u32 capacity, k;
};

// Keys ascend as (score, row) does, and are distinct within a list.
INLINE u64 get_sort_key(const Hit& hit) {
  const u32 bits = __float_as_uint(hit.score);
  return (u64)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | hit.row;
}

struct SharedState {
  u64 keys[MAX_SELECTED_COUNT], prefix;
  u32 histogram[BIN_COUNT], remaining_count, is_complete, selected_count;
};

// A radix selection. Returns a bound that exactly `k` of the `hit_count` keys do not exceed.
INLINE u64 find_key_bound(const Hit* hits, u32 hit_count, u32 k, SharedState& state) {
  u64 prefix = 0;
  for (int shift = 56;; shift -= 8) {
    state.histogram[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 4
    for (u32 i = threadIdx.x; i < hit_count; i += BIN_COUNT) {
      const u64 digits = get_sort_key(hits[i]) >> shift;
      if (digits >> 8 == prefix) atomicAdd(&state.histogram[digits % BIN_COUNT], 1u);
    }
    __syncthreads();
    u32 lower_count = 0;
    for (u32 bin = 0; bin < threadIdx.x; ++bin) lower_count += state.histogram[bin];
    const u32 upper_count = lower_count + state.histogram[threadIdx.x];
    if (lower_count < k && k <= upper_count) {
      state.prefix = prefix << 8 | threadIdx.x;
      state.remaining_count = k - lower_count;
      state.is_complete = k == upper_count;
    }
    __syncthreads();
    prefix = state.prefix, k = state.remaining_count;
    if (state.is_complete || shift == 0) return ((prefix + 1) << shift) - 1;
  }
}

extern "C" __global__ void __launch_bounds__(BIN_COUNT) select_nearest(const Selection job) {
  SharedState& state = *static_cast<SharedState*>(get_shared_memory());
  const u32 probe = blockIdx.x, hit_count = job.hit_counts[probe];
  Hit *list = job.lists + (u64)probe * job.capacity, *results = job.results + probe * job.k;
  if (hit_count > job.capacity) {
    // `hit_counts` keeps its value, so every later selection reports the overflow too.
    for (u32 i = threadIdx.x; i < job.k; i += BIN_COUNT) results[i].overlap_bits = -1;
    if (threadIdx.x == 0) job.limits[probe] = -POSITIVE_INFINITY;
    return;
  }
  if (threadIdx.x == 0) state.selected_count = 0;
  __syncthreads();
  const u64 key_bound = hit_count > job.k ? find_key_bound(list, hit_count, job.k, state) : ~0ull;
#pragma unroll 4
  for (u32 i = threadIdx.x; i < hit_count; i += BIN_COUNT) {
    const u64 key = get_sort_key(list[i]);
    if (key > key_bound) continue;
    const u32 index = atomicAdd(&state.selected_count, 1u);
    state.keys[index] = key, results[index] = list[i];
  }
  __syncthreads();

  const u32 selected_count = min(hit_count, job.k);
  for (u32 i = threadIdx.x; i < selected_count; i += BIN_COUNT) {
    u32 rank = 0;
    for (u32 j = 0; j < selected_count; ++j) rank += state.keys[j] < state.keys[i];
    list[rank] = results[i];
    // Later scans cover later rows, which lose a tie.
    if (rank == job.k - 1) job.limits[probe] = nextafterf(results[i].score, -POSITIVE_INFINITY);
  }
  __syncthreads();
  for (u32 i = threadIdx.x; i < job.k; i += BIN_COUNT)
    results[i] = i < selected_count ? list[i] : Hit{};
  if (threadIdx.x == 0) job.hit_counts[probe] = selected_count;
}
