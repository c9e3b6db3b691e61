#pragma once

#include <nybble/types.h>

#include <memory>
#include <stdexcept>

namespace nybble {

class Error : public std::runtime_error {
 public:
  Error(nybble_status status, const char* message) : std::runtime_error(message), status_(status) {}
  nybble_status status() const noexcept { return status_; }

 private:
  nybble_status status_;
};

enum class DType : nybble_dtype {
  f32 = NYBBLE_F32,
  f16 = NYBBLE_F16,
  bf16 = NYBBLE_BF16,
  f64 = NYBBLE_F64,
  e4m3 = NYBBLE_E4M3
};

constexpr size_t size_of(DType dtype) {
  return dtype == DType::f64 ? 8 : dtype == DType::f32 ? 4 : dtype == DType::e4m3 ? 1 : 2;
}

// As a row stride: each row follows the last with no gap.
inline constexpr int64_t contiguous = NYBBLE_CONTIGUOUS;

// A matrix in someone else's memory. Like a span, it is written through only where it is a call's output.
struct View {
  const void* data = nullptr;
  DType dtype = DType::f32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = contiguous;  // in elements
  size_t offset = 0;                // in bytes
};

struct Threads {
  int64_t count = 0;
  nybble_parallel_for parallel_for = nullptr;
  void* context = nullptr;
};

namespace detail {

inline void check(nybble_status status) {
  if (status != NYBBLE_OK) throw Error(status, nybble_last_error());
}

// Calls a C function whose last parameter receives its result.
template <class Result, class Function, class... Arguments>
Result receive(Result result, Function function, Arguments... arguments) {
  check(function(arguments..., &result));
  return result;
}

// Objects are immutable, so copies of a wrapper share one.
template <class Object, class Function, class... Arguments>
std::shared_ptr<const Object> make(void (*free)(Object*), Function function, Arguments... arguments) {
  return std::shared_ptr<Object>(receive<Object*>(nullptr, function, arguments...), free);
}

inline nybble_view to_c(const View& view) {
  return {sizeof(nybble_view),
          const_cast<void*>(view.data),
          static_cast<nybble_dtype>(view.dtype),
          view.rows,
          view.columns,
          view.row_stride,
          view.offset};
}

inline const nybble_view* if_given(const nybble_view& view) {
  return view.data != nullptr || view.rows != 0 || view.columns != 0 ? &view : nullptr;
}

inline nybble_threads to_c(const Threads& threads) {
  return {sizeof(nybble_threads), threads.count, threads.parallel_for, threads.context};
}

// The address of a temporary, good until the end of the statement.
template <class Struct>
const Struct* address(const Struct& value) {
  return &value;
}

}  // namespace detail

inline const char* version() { return nybble_version(); }

inline void convert(const View& from, const View& to) {
  using namespace detail;
  check(nybble_convert(address(to_c(from)), address(to_c(to))));
}

}  // namespace nybble
