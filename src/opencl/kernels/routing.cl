// The steps around routed products. In both, the bias holds the router's weights.

// Gives y a row for each pair that has an expert: its row of x, times its weight.
WORK_GROUP kernel void weigh_inputs(KERNEL_ARGUMENTS) {
  const int column = get_global_id(0);
  const int pair = get_group_id(1);
  if (call.tokens == 0 || column >= call.routing.columns || expert_of(ids, call, pair) < 0) return;
  const float input =
      load_element(x + call.x.offset + pair / call.routing.sharing * call.x.row_stride, call.x.type, column);
  store_element(y + call.y.offset + pair * call.y.row_stride, call.y.type, column,
                load_element(bias + call.bias.offset, TYPE_F32, pair) * input);
}

// Here x holds a row for each pair, and there may be no weights.
WORK_GROUP kernel void combine(KERNEL_ARGUMENTS) {
  const int column = get_global_id(0);
  const long row = get_group_id(1);
  if (call.tokens == 0 || column >= call.routing.columns) return;
  float sum = 0;
  for (int pair = row * call.routing.sharing; pair < (row + 1) * call.routing.sharing; ++pair) {
    if (expert_of(ids, call, pair) < 0) continue;
    const float weight = call.bias.type != 0 ? load_element(bias + call.bias.offset, TYPE_F32, pair) : 1;
    sum = multiply_add(weight, load_element(x + call.x.offset + pair * call.x.row_stride, call.x.type, column), sum);
  }
  store_element(y + call.y.offset + row * call.y.row_stride, call.y.type, column,
                plus_c(call.alpha * sum, c, call, row, column));
}
