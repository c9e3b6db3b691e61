#include "progress.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <cstdio>

#include "text.hpp"

namespace nybble::cli {
namespace {

constexpr const char* clear_line = "\r\033[K";

}  // namespace

Progress::Progress(size_t steps) : steps_(steps), visible_(isatty(STDERR_FILENO) != 0) {}

Progress::~Progress() {
  if (visible_) static_cast<void>(std::fputs(clear_line, stderr));
}

void Progress::begin_step(std::string_view what) {
  ++step_;
  // Cut short, since a line that wraps cannot be rewritten.
  if (visible_) fmt::print(stderr, "{}[{}/{}] {:.64}", clear_line, step_, steps_, printable(what));
}

}  // namespace nybble::cli
