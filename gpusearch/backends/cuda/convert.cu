// Converts templates from the stored bit order to the device's. geometry.py defines both.

struct Track {
  int first_bit, first_column;  // `first_bit` is in column 0 of the ring, or -1 for padding.
};

// Packed by `pack_bit_order` in memory.py.
struct BitOrder {
  const Track* tracks;  // (segment count, 128)
  int column_count, cell_bits, row_bytes, segment_units;
};

struct Words {
  u32 code, mask;
};

// Reads 32 tracks, each `column_offset` columns after its first. `column_offset` is in
// [0, column_count). Stored rows have the high bit of each byte first.
INLINE Words gather_words(const BitOrder& order, const unsigned char* code,
                          const unsigned char* mask, int first_track, int column_offset) {
  Words words = {};
#pragma unroll 8
  for (int i = 0; i < 32; ++i) {
    const Track track = order.tracks[first_track + i];
    int column = track.first_column + column_offset;
    if (column >= order.column_count) column -= order.column_count;
    const u32 bit = max(track.first_bit, 0) + column * order.cell_bits;
    const u32 is_data = track.first_bit >= 0;
    words.code |= (code[bit / 8] >> (7 - bit % 8) & is_data) << i;
    words.mask |= (mask[bit / 8] >> (7 - bit % 8) & is_data) << i;
  }
  return words;
}

struct RowConversion {
  BitOrder order;
  const unsigned char* stored_rows;  // (code and mask, row_count, row_bytes)
  u32* converted_rows;               // (row_count, chunk count, code and mask, 4 words, 4 units)
  u32 row_count, padding;
};

extern "C" __global__ void convert_rows(const RowConversion job) {
  const BitOrder& order = job.order;
  const u32 row_words = order.row_bytes / 4, word_count = job.row_count * row_words;
  for (u32 i = blockIdx.x * blockDim.x + threadIdx.x; i < word_count; i += gridDim.x * blockDim.x) {
    const int unit = i % row_words / 16 * 4 + i % 4, word = i / 4 % 4;
    const unsigned char* code = job.stored_rows + i / row_words * order.row_bytes;
    const int first_track = unit / order.segment_units * 128 + word * 32;
    const Words words = gather_words(order, code, code + job.row_count * order.row_bytes,
                                     first_track, unit % order.segment_units);
    u32* output = job.converted_rows + i / 16 * 32 + i % 16;
    output[0] = words.code, output[16] = words.mask;
  }
}

struct ProbeConversion {
  BitOrder order;
  // (probe_count, code and mask, row_bytes) or, with `has_rotations`, `shift_count` rotations of
  // each probe.
  const unsigned char* stored_rows;
  u32* planes;  // (group_count, ones, zeros and mask, plane_words)
  u32 probe_count, group_count, group_size, plane_words;
  const int* shifts;
  int is_wrapped, has_rotations, shift_count, max_shift, pass_columns, padding;
};

extern "C" __global__ void convert_probes(const ProbeConversion job) {
  const BitOrder& order = job.order;
  const u32 i = blockIdx.x * blockDim.x + threadIdx.x, group = i / job.plane_words;
  if (group >= job.group_count) return;
  const int word = i % 4, vector_index = i % job.plane_words / 4, unit_count = order.row_bytes / 16;
  // Padding repeats the last probe and the last rotation. The scan does not report either.
  int template_index =
      min(group * job.group_size + vector_index % job.group_size, job.probe_count - 1);
  int segment, column_offset;
  if (job.is_wrapped) {
    const int segment_count = unit_count / order.segment_units;
    const int wrapped_units = job.plane_words / (4 * job.group_size * segment_count);
    const int unit = vector_index / job.group_size;
    segment = unit / wrapped_units;
    column_offset =
        (unit % wrapped_units + order.column_count - job.max_shift) % order.column_count;
  } else {
    const int unit = vector_index / job.pass_columns % unit_count;
    const int pass = vector_index / job.pass_columns / unit_count;
    const int position =
        (pass * job.pass_columns + vector_index % job.pass_columns) / job.group_size;
    const int shift_index = min(position, job.shift_count - 1);
    if (job.has_rotations) template_index = template_index * job.shift_count + shift_index;
    const int shift = job.has_rotations ? 0 : job.shifts[shift_index];
    segment = unit / order.segment_units;
    column_offset = (unit % order.segment_units + order.column_count - shift) % order.column_count;
  }
  const unsigned char* code = job.stored_rows + (u64)template_index * 2 * order.row_bytes;
  const Words words =
      gather_words(order, code, code + order.row_bytes, segment * 128 + word * 32, column_offset);
  u32* output = job.planes + (u64)group * 3 * job.plane_words + i % job.plane_words;
  output[0] = words.code & words.mask;
  output[job.plane_words] = ~words.code & words.mask;
  output[2 * job.plane_words] = words.mask;
}
