// What ggml's test-backend-ops leaves out: the buffers, the scheduler, and a ggml that does not fit.
#include <dlfcn.h>
#include <ggml-backend-impl.h>
#include <ggml-cpp.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <random>
#include <string>
#include <vector>

namespace {

const char* feigned_version = nullptr;

}  // namespace

// The backend finds this before the library's.
extern "C" [[gnu::visibility("default")]] const char* ggml_version() {
  if (feigned_version != nullptr) return feigned_version;
  return reinterpret_cast<const char* (*)()>(dlsym(RTLD_NEXT, "ggml_version"))();
}

namespace {

constexpr int64_t inputs = 512;
constexpr int64_t outputs = 75;
constexpr int64_t experts = 3;

using Bytes = std::vector<uint8_t>;
using Floats = std::vector<float>;

ggml_backend_dev_t device() {
  static ggml_backend_dev_t loaded = [] {
    ggml_backend_load_all_from_path(PROGRAMS);
    ggml_backend_reg_t registration = ggml_backend_load(BACKEND_PATH);
    return registration != nullptr ? ggml_backend_reg_dev_get(registration, 0) : nullptr;
  }();
  if (loaded == nullptr) throw std::runtime_error("the backend did not load");
  return loaded;
}

ggml_context_ptr new_context() { return ggml_context_ptr(ggml_init({size_t{1} << 20, nullptr, true})); }

Floats gaussian(int64_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  Floats values(count);
  std::ranges::generate(values, [&] { return normal(random); });
  return values;
}

Bytes blocks_for(const ggml_tensor* tensor, unsigned seed) {
  Bytes blocks(ggml_nbytes(tensor));
  const Floats values = gaussian(ggml_nelements(tensor), seed);
  ggml_quantize_chunk(tensor->type, values.data(), blocks.data(), 0, ggml_nrows(tensor), tensor->ne[0], nullptr);
  return blocks;
}

template <class Vector>
Vector contents(const ggml_tensor* tensor) {
  Vector values(ggml_nbytes(tensor) / sizeof(typename Vector::value_type));
  ggml_backend_tensor_get(tensor, values.data(), 0, ggml_nbytes(tensor));
  return values;
}

// A tensor in the backend's buffer, as a model's loader leaves it.
struct Weights {
  Weights(ggml_type type, int64_t matrices)
      : tensor(ggml_new_tensor_3d(context.get(), type, inputs, outputs, matrices)),
        buffer(ggml_backend_alloc_ctx_tensors_from_buft(context.get(), ggml_backend_dev_buffer_type(device()))),
        blocks(blocks_for(tensor, 1)) {
    ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    ggml_backend_tensor_set(tensor, blocks.data(), 0, blocks.size());
  }

  double dot(int64_t row, const float* x) const {
    Floats weights(inputs);
    ggml_get_type_traits(tensor->type)->to_float(&blocks[row * tensor->nb[1]], weights.data(), inputs);
    double sum = 0;
    for (int64_t i = 0; i < inputs; ++i) sum += static_cast<double>(weights[i]) * x[i];
    return sum;
  }

  ggml_context_ptr context = new_context();
  ggml_tensor* tensor;
  ggml_backend_buffer_ptr buffer;
  Bytes blocks;
};

class Types : public testing::TestWithParam<ggml_type> {};

TEST_P(Types, GiveBackTheirBlocks) {
  const Weights weights(GetParam(), experts);
  EXPECT_EQ(contents<Bytes>(weights.tensor), weights.blocks);
}

TEST_P(Types, CanBeWrittenInPieces) {
  const Weights weights(GetParam(), experts);
  const Bytes others = blocks_for(weights.tensor, 2);
  const size_t cut = 100 * weights.tensor->nb[1];
  ggml_backend_tensor_set(weights.tensor, &others[cut], cut, others.size() - cut);
  ggml_backend_tensor_set(weights.tensor, others.data(), 0, cut);
  EXPECT_EQ(contents<Bytes>(weights.tensor), others);
}

TEST_P(Types, AreKeptOnlyPacked) {
  const Weights weights(GetParam(), experts);
  Bytes is_resident(weights.blocks.size() / getpagesize() + 1);
  ASSERT_EQ(mincore(weights.tensor->data, weights.blocks.size(), is_resident.data()), 0);
  EXPECT_EQ(is_resident, Bytes(is_resident.size()));
}

TEST_P(Types, AreMultipliedBetweenTheCpusOperations) {
  constexpr int64_t tokens = 5;
  const Weights dense(GetParam(), 1);
  const Weights stack(GetParam(), experts);
  const ggml_context_ptr context = new_context();
  ggml_tensor* x = ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, inputs, tokens);
  ggml_tensor* ids = ggml_new_tensor_2d(context.get(), GGML_TYPE_I32, 1, tokens);
  ggml_set_input(x);
  ggml_set_input(ids);
  ggml_tensor* negated = ggml_neg(context.get(), x);
  ggml_tensor* shared = ggml_mul_mat(context.get(), dense.tensor, negated);
  ggml_tensor* routed =
      ggml_mul_mat_id(context.get(), stack.tensor, ggml_reshape_3d(context.get(), x, inputs, 1, tokens), ids);
  ggml_tensor* y = ggml_sub(context.get(), ggml_reshape_2d(context.get(), routed, outputs, tokens), shared);
  ggml_cgraph* graph = ggml_new_graph(context.get());
  ggml_build_forward_expand(graph, y);

  const ggml_backend_ptr ours(ggml_backend_dev_init(device(), nullptr));
  const ggml_backend_ptr cpu(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
  std::array backends{ours.get(), cpu.get()};
  const ggml_backend_sched_ptr scheduler(
      ggml_backend_sched_new(backends.data(), nullptr, backends.size(), GGML_DEFAULT_GRAPH_SIZE, false, true));
  ASSERT_TRUE(ggml_backend_sched_alloc_graph(scheduler.get(), graph));
  EXPECT_EQ(ggml_backend_sched_get_tensor_backend(scheduler.get(), shared), ours.get());
  EXPECT_EQ(ggml_backend_sched_get_tensor_backend(scheduler.get(), routed), ours.get());
  EXPECT_EQ(ggml_backend_sched_get_tensor_backend(scheduler.get(), y), cpu.get());
  EXPECT_EQ(y->src[1], shared) << "the result is copied out of the backend";

  const Floats values = gaussian(inputs * tokens, 3);
  const std::array<int32_t, tokens> choices{2, 0, 2, 1, 2};
  ggml_backend_tensor_set(x, values.data(), 0, ggml_nbytes(x));
  ggml_backend_tensor_set(ids, choices.data(), 0, sizeof choices);
  ASSERT_EQ(ggml_backend_sched_graph_compute(scheduler.get(), graph), GGML_STATUS_SUCCESS);

  const auto got = contents<Floats>(y);
  double errors = 0;
  double squares = 0;
  for (int64_t token = 0; token < tokens; ++token) {
    for (int64_t row = 0; row < outputs; ++row) {
      const float* input = &values[token * inputs];
      const double wanted = stack.dot(choices[token] * outputs + row, input) + dense.dot(row, input);
      errors += std::pow(got[token * outputs + row] - wanted, 2);
      squares += wanted * wanted;
    }
  }
  EXPECT_LT(std::sqrt(errors / squares), 1e-2);  // int8 activations give 6e-3
}

INSTANTIATE_TEST_SUITE_P(Llama, Types,
                         testing::Values(GGML_TYPE_Q4_0, GGML_TYPE_Q4_1, GGML_TYPE_Q4_K, GGML_TYPE_IQ4_NL,
                                         GGML_TYPE_IQ4_XS, GGML_TYPE_MXFP4, GGML_TYPE_NVFP4, GGML_TYPE_Q5_0,
                                         GGML_TYPE_Q5_1, GGML_TYPE_Q5_K, GGML_TYPE_Q6_K, GGML_TYPE_Q8_0),
                         [](const auto& info) { return ggml_type_name(info.param); });

TEST(Llama, DeclinesOtherTypesAndOperations) {
  const ggml_context_ptr context = new_context();
  const auto matrix = [&](ggml_type type) { return ggml_new_tensor_2d(context.get(), type, inputs, outputs); };
  const auto takes = [](const ggml_tensor* node) { return ggml_backend_dev_supports_op(device(), node); };
  ggml_tensor* x = matrix(GGML_TYPE_F32);
  EXPECT_TRUE(takes(ggml_mul_mat(context.get(), matrix(GGML_TYPE_Q4_0), x)));
  for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_Q2_K, GGML_TYPE_Q3_K}) {
    EXPECT_FALSE(takes(ggml_mul_mat(context.get(), matrix(type), x))) << ggml_type_name(type);
  }
  EXPECT_FALSE(takes(ggml_add(context.get(), x, x)));
  EXPECT_FALSE(
      takes(ggml_get_rows(context.get(), matrix(GGML_TYPE_Q4_0), ggml_new_tensor_1d(context.get(), GGML_TYPE_I32, 1))));
}

// As a LoRA adapter's are, which take the buffers of the weights that they adapt.
TEST(Llama, OtherTensorsInItsBuffersAreTheCpus) {
  const Weights adapter(GGML_TYPE_F16, 1);
  EXPECT_TRUE(ggml_backend_buffer_is_host(adapter.tensor->buffer));
  EXPECT_EQ(contents<Bytes>(adapter.tensor), adapter.blocks);
}

TEST(Llama, CannotBeNamedInAListOfDevices) {
  EXPECT_TRUE(std::string_view(ggml_backend_dev_name(device())).starts_with("nybble,"));
  EXPECT_EQ(ggml_backend_dev_by_name("nybble"), nullptr);
}

// A device stays registered, so this runs in a child.
TEST(Llama, LeavesTheWeightsToAGpu) {
  const auto is_offered_and_takes = [] {
    const ggml_context_ptr context = new_context();
    const ggml_backend_buffer_ptr empty(ggml_backend_buft_alloc_buffer(ggml_backend_dev_buffer_type(device()), 0));
    ggml_tensor* weights = ggml_new_tensor_2d(context.get(), GGML_TYPE_Q4_0, inputs, outputs);
    weights->buffer = empty.get();
    ggml_tensor* x = ggml_new_tensor_1d(context.get(), GGML_TYPE_F32, inputs);
    return ggml_backend_dev_supports_op(device(), ggml_mul_mat(context.get(), weights, x));
  };
  EXPECT_TRUE(is_offered_and_takes());
  const auto beside_a_gpu = [&](const char* setting) {
    static ggml_backend_device gpu = *device();
    gpu.iface.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
    ggml_backend_device_register(&gpu);
    setenv("NYBBLE_BESIDE_GPU", setting, 1);
    std::_Exit(is_offered_and_takes() ? 1 : 0);
  };
  EXPECT_EXIT(beside_a_gpu(""), testing::ExitedWithCode(0), "prompts stay on the GPU");
  EXPECT_EXIT(beside_a_gpu("1"), testing::ExitedWithCode(1), "");
}

std::string refusal() {
  std::string log;
  ggml_log_set([](ggml_log_level, const char* text, void* out) { *static_cast<std::string*>(out) += text; }, &log);
  EXPECT_EQ(ggml_backend_load(BACKEND_PATH), nullptr);
  ggml_log_set(nullptr, nullptr);
  return log;
}

TEST(Llama, RefusesAnotherVersionOfGgml) {
  const std::string built_for = ggml_version();
  feigned_version = "0.0.1";
  const std::string log = refusal();
  feigned_version = nullptr;
  EXPECT_NE(log.find("it was built for ggml " + built_for + ", and this is 0.0.1"), std::string::npos) << log;
}

TEST(Llama, RefusesUnknownActivations) {
  device();
  setenv("NYBBLE_ACTIVATIONS", "int4", 1);
  const std::string log = refusal();
  unsetenv("NYBBLE_ACTIVATIONS");
  EXPECT_NE(log.find("NYBBLE_ACTIVATIONS is 'int4'; it must be int8, int16 or f32"), std::string::npos) << log;
}

}  // namespace
