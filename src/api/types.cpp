#include <algorithm>
#include <array>
#include <new>
#include <string_view>

#include "api/boundary.hpp"

namespace nybble::impl {
namespace {

// A fixed buffer, because running out of memory is among the things to report.
thread_local std::array<char, 2048> last_error{};

nybble_status report(nybble_status status, std::string_view message) noexcept {
  *std::copy_n(message.begin(), std::min(message.size(), last_error.size() - 1), last_error.begin()) = '\0';
  return status;
}

}  // namespace

nybble_status report_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return report(error.status(), error.what());
  } catch (const std::bad_alloc&) {
    return report(NYBBLE_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return report(NYBBLE_INTERNAL_ERROR, error.what());
  } catch (...) {
    return report(NYBBLE_INTERNAL_ERROR, "an unknown exception");
  }
}

}  // namespace nybble::impl

using namespace nybble::impl;

const char* nybble_version() { return NYBBLE_VERSION; }

const char* nybble_last_error() { return last_error.data(); }

nybble_status nybble_convert(const nybble_view* from, const nybble_view* to) {
  return guarded(
      [&] { convert(read_view("the source", from, Types::all), read_view("the destination", to, Types::all)); });
}
