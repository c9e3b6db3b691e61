#include "npy.hpp"

#include "fuzz/fuzz.hpp"

namespace nybble::fuzz {

using namespace test;

std::vector<std::string> seeds() {
  const std::string rows = "{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }\n";
  const std::string columns = "{'descr': '>f2', 'fortran_order': True, 'shape': (2, 3, 2)}";
  const std::string values(24, 'x');
  return {"\x93NUMPY" + bytes_of<uint16_t>(1) + bytes_of<uint16_t>(rows.size()) + rows + values,
          "\x93NUMPY" + bytes_of<uint16_t>(2) + bytes_of<uint32_t>(columns.size()) + columns + values};
}

void feed(std::string_view input, const TemporaryFolder& folder) {
  cli::NpyArray array;
  try {
    array = cli::read_npy(folder.write("x.npy", input));
  } catch (const std::runtime_error&) {
    return;
  }
  if (array.shape.empty()) return;
  const View view = array.as_matrix();
  if (view.rows * view.columns * size_of(view.dtype) != array.data.size()) std::abort();
}

}  // namespace nybble::fuzz
