#pragma once

#include <cstddef>
#include <string_view>

namespace nybble::cli {

// One line on standard error, if that is a terminal, which each step rewrites and the destructor clears.
class Progress {
 public:
  explicit Progress(size_t steps);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void begin_step(std::string_view what);

 private:
  size_t steps_;
  size_t step_ = 0;
  bool visible_;
};

}  // namespace nybble::cli
