// The weights into y, with the producer's own roundings. A lane takes eight columns of a quad.
WORK_GROUP kernel void dequantize(KERNEL_ARGUMENTS) {
  local float levels[16];
  share_levels(levels, table);
  barrier(CLK_LOCAL_MEM_FENCE);
  const int first_column = get_global_id(0) * 8;
  if (call.tokens == 0 || first_column >= w.columns) return;

  for (int first_row = get_group_id(1) * 4; first_row < w.rows; first_row += get_num_groups(1) * 4) {
    const Origin origin = origin_of(blob, w, first_row / 4);
    const Affine affine = affine_of(w, origin, load_group(w, origin, first_column));
    const Run run = load_run(codes, origin, first_column, 0);
    const Eight eight = eight_at(&run, first_column);
#pragma unroll 1
    for (int column = first_column; column < min(first_column + 8, w.columns); ++column) {
      const int input = w.column_map != 0 ? ((global const int*)(blob + w.column_map))[column] : column;
      const uint4 code = WIDE ? rotate_bytes(eight, column % 8, 24) >> (32 - BITS) : eight.evens >> column % 8 * 4 & 15;
      const float4 level = DEQUANTIZER == TABLE_DEQUANTIZER    ? look_up(levels, eight.evens, column % 8)
                           : DEQUANTIZER == FLOAT8_DEQUANTIZER ? float8_levels(eight, column % 8) * 0x1p8f
                                                               : convert_float4(as_int4(code - affine.zero));
      float4 weights = affine.scale * level + affine.offset;
#pragma unroll 1
      for (int row = first_row; input >= 0 && row < min(first_row + 4, w.rows); ++row, weights = weights.yzwx) {
        store_element(y + call.y.offset + source_row(call.gate, row) * call.y.row_stride, call.y.type, input,
                      if_stamped(blob, w, weights.x));
      }
    }
  }
}
