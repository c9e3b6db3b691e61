// The end of a routed product. Here x holds a row for each pair, and the bias the router's weights, if there are any.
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
