// Guesses how large each input of a layer is, from the model's weights alone, so that a quantizer with no calibration
// data can still spare the inputs that matter. Three signs multiply:
//
//   - An input is large if the rows that produce it are: those of gate and up for down, and for attention those that
//     write to the residual stream, in every layer.
//   - A norm's weight scales it.
//   - Training leaves a large input with a small column.
//
// It goes by Llama's names, which most models share. A poor guess costs only some of the search's gain.
#pragma once

#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "core/threads.hpp"
#include "formats/checkpoint.hpp"

namespace nybble::impl::formats {

class ImportanceEstimator {
 public:
  explicit ImportanceEstimator(const Checkpoint& checkpoint) : checkpoint_(checkpoint) {}

  // For a dense matrix: a number for each column, or ones where the model gives no sign.
  std::vector<float> estimate(std::string_view name, const Threads& threads) const;

 private:
  // What the layers of one list, such as "model.layers", have in common.
  struct ResidualStream {
    std::vector<double> energy;
    bool norms_are_factors;  // some models store each one's difference from 1
  };

  const Tensor* floats(std::string_view name, const Shape& shape) const;
  std::vector<double> of_down(std::string_view module, const Tensor& down, const Threads& threads) const;
  std::vector<double> of_attention(std::string_view layer, const Tensor& projection, const Threads& threads) const;
  const ResidualStream& stream_of(std::string_view layers, int64_t width, const Threads& threads) const;

  const Checkpoint& checkpoint_;
  mutable std::mutex mutex_;
  mutable std::map<std::pair<std::string, int64_t>, ResidualStream> streams_;
};

}  // namespace nybble::impl::formats
