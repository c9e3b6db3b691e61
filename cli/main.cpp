// The command line's grammar, and the exit status.
#include <CLI/CLI.hpp>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <functional>
#include <memory>
#include <system_error>

#include "commands.hpp"
#include "error.hpp"
#include "text.hpp"
#include "values.hpp"

namespace nybble::cli {
namespace {

constexpr int failed_job = 1;
constexpr int wrong_call = 2;

// An option with one value, which `parse` turns into `target`.
template <class Target, class Parse>
CLI::Option* add_value(CLI::App& command, const char* name, Target& target, Parse parse, const char* help) {
  return command.add_option_function<std::string>(
      name, [&target, parse](const std::string& text) { target = parse(text); }, help);
}

template <class Target>
CLI::Option* add_text(CLI::App& command, const char* name, Target& target, const char* help) {
  return add_value(command, name, target, std::identity(), help);
}

// An option that may be repeated, or take values separated by commas. A value given twice counts once.
template <class Value, class Parse>
CLI::Option* add_list(CLI::App& command, const char* name, std::vector<Value>& target, Parse parse, const char* help) {
  const auto assign = [&target, parse](const std::vector<std::string>& texts) {
    target.clear();
    for (const std::string& text : texts) {
      const Value& value = parse(text);
      if (std::ranges::find(target, value) == target.end()) target.push_back(value);
    }
  };
  return command.add_option_function<std::vector<std::string>>(name, assign, help)
      ->delimiter(',')
      ->allow_extra_args(false);
}

template <class Target>
CLI::Option* add_checkpoint(CLI::App& command, Target& target) {
  return add_text(command, "CHECKPOINT", target, "A model folder, a .safetensors file or a .gguf file")->type_name("");
}

// Adds --device, and has the command run there.
template <class Arguments, class Run>
void run_on_device(CLI::App& command, const std::shared_ptr<Arguments>& arguments, Run run) {
  const auto device = std::make_shared<std::string>("auto");
  add_text(command, "--device", *device, "auto (the default), cpu, cuda[:i] or opencl[:i]")->type_name("DEVICE");
  command.callback([=] { run(*arguments, parse_device(*device)); });
}

void add_devices(CLI::App& app) {
  app.add_subcommand("devices", "List what nybble can run on, and why not where it cannot")->callback(run_devices);
}

void add_inspect(CLI::App& app) {
  CLI::App& command = *app.add_subcommand("inspect", "List a checkpoint's layers, formats and sizes");
  const auto arguments = std::make_shared<InspectArguments>();
  add_checkpoint(command, arguments->checkpoint)->required();
  command.add_flag("--json", arguments->json, "Print JSON");
  command.callback([=] { run_inspect(*arguments); });
}

void add_matmul(CLI::App& app) {
  CLI::App& command = *app.add_subcommand("matmul", "Multiply an .npy array by one layer, and add its bias");
  const auto arguments = std::make_shared<MatmulArguments>();
  add_checkpoint(command, arguments->checkpoint)->required();
  add_text(command, "--layer", arguments->layer, "As `nybble inspect` names it")->type_name("NAME")->required();
  add_value(command, "--expert", arguments->expert, parse_expert, "Which matrix of a stack of experts, from 0")
      ->type_name("I");
  add_text(command, "--input", arguments->input, "[..., K] in f16, f32 or f64")->type_name("X.npy")->required();
  add_text(command, "--output", arguments->output, "[..., N]; bf16 is saved as f32")->type_name("Y.npy")->required();
  add_value(command, "--dtype", arguments->dtype, parse_dtype, "f32, f16 or bf16; by default X's type, and f32 for f64")
      ->type_name("TYPE");
  run_on_device(command, arguments, run_matmul);
  command.footer("Example:\n  nybble matmul model.gguf --layer blk.0.ffn_down --input x.npy --output y.npy");
}

void add_check(CLI::App& app) {
  CLI::App& command = *app.add_subcommand("check", "Try nybble's promises on this machine, against float64");
  const auto arguments = std::make_shared<CheckArguments>();
  add_checkpoint(command, arguments->checkpoint);
  run_on_device(command, arguments, run_check);
  command.footer("Without a checkpoint it checks generated matrices.");
}

void add_bench(CLI::App& app) {
  CLI::App& command = *app.add_subcommand("bench", "Measure speed and error, beside a plain read of the same weights");
  const auto arguments = std::make_shared<BenchArguments>();
  GeneratedFormat& format = arguments->format;
  BenchSettings& settings = arguments->settings;

  CLI::Option* checkpoint = add_checkpoint(command, arguments->checkpoint);
  for (CLI::Option* option : {
           add_list(command, "--model", arguments->models, parse_model,
                    "A layer of a model such as llama-8b, or the experts of one such as qwen3-30b-a3b")
               ->type_name("NAME"),
           add_list(command, "--shape", arguments->shapes, parse_shape, "N outputs by K inputs")->type_name("NxK"),
           add_value(command, "--group-size", format.group_size, parse_group,
                     "Weights per scale: a multiple of 16, or row (default 128)")
               ->type_name("SIZE"),
           command.add_flag("--zero-points", format.zero_points, "Give each group a zero point"),
           add_value(command, "--format", format.named, parse_format,
                     "Instead of those: q4_k, nf4, mxfp4, nvfp4 and others")
               ->type_name("NAME"),
           command.add_flag("--act-order", format.act_order, "Assign the inputs to groups in shuffled order"),
       }) {
    option->group("Generated weights")->excludes(checkpoint);
  }
  command.get_option("--format")->excludes("--group-size", "--zero-points");
  add_list(command, "--batch", settings.batches, parse_batch, "Rows of activations (default 1,8,16)")->type_name("M");
  add_value(command, "--dtype", settings.dtype, parse_dtype, "f32, f16 or bf16 (the default)")->type_name("TYPE");
  add_value(command, "--activations", settings.activations, parse_activations,
            "On the CPU: int16 (the default), int8 or f32. On CUDA: fp8")
      ->type_name("TYPE");
  add_list(command, "--launch", settings.launches, parse_launch,
           "On a GPU: chain (the default), spaced, serial or rewritable")
      ->type_name("MODE");
  add_text(command, "--plan", settings.plan, "Force \"kernel setting=value ...\"; may change in any release")
      ->type_name("PLAN");
  command.add_flag("--json", arguments->json, "Print JSON");
  command.add_flag("--batch-invariant", settings.batch_invariant, "Give each row the same bits at every batch");
  command.add_flag("--no-cublas", settings.without_cublas, "Do not time cuBLAS beside nybble");
  run_on_device(command, arguments, [](BenchArguments& given, const Device& device) {
    if (!given.checkpoint && given.models.empty() && given.shapes.empty())
      given.models.push_back(harness::models.data());
    run_bench(given, device);
  });
  command.footer(
      "Without a checkpoint, model or shape it measures llama-8b. Separate several values with commas.\n\n"
      "Examples:\n"
      "  nybble bench --shape 14336x4096 --batch 1,8,64\n"
      "  nybble bench --model llama-8b,llama-70b --launch chain,spaced --json\n"
      "  nybble bench model.gguf");
}

void add_quantize(CLI::App& app) {
  CLI::App& command = *app.add_subcommand("quantize", "Turn a 16-bit or f32 model into 4-bit compressed-tensors");
  const auto arguments = std::make_shared<QuantizeArguments>();
  add_text(command, "MODEL", arguments->model, "A model folder or a .safetensors file")->type_name("")->required();
  add_text(command, "--output", arguments->output, "A new or empty folder")->type_name("FOLDER")->required();
  add_value(command, "--group-size", arguments->group_size, parse_quantize_group,
            "Weights per scale: 32, 64 or 128. Without this, groups of 32 with zero points")
      ->type_name("SIZE");
  command.add_flag("--zero-points", arguments->zero_points, "Give each group a zero point");
  command.add_flag("--not-for-transformers", arguments->not_for_transformers,
                   "Also write what transformers cannot open, such as any stack of experts");
  add_list(command, "--ignore", arguments->ignored, std::identity(),
           "Leave layers whose names hold this text as they are")
      ->type_name("TEXT");
  command.callback([=] { run_quantize(*arguments); });
  command.footer("Example:\n  nybble quantize Qwen3-8B --output Qwen3-8B-4bit");
}

void run(int argc, char** argv) {
  CLI::App app("Multiplies activations by 4-bit weights.", "nybble");
  app.set_version_flag("--version", fmt::format("nybble {}", version()));
  app.require_subcommand(0, 1);
  add_devices(app);
  add_inspect(app);
  add_matmul(app);
  add_check(app);
  add_bench(app);
  add_quantize(app);
  // Set last, since commands inherit it.
  app.footer(
      "`nybble COMMAND --help` says more. Exits with 0, with 1 for a failed job or check, and 2 for a wrong call.");

  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) fail<UsageError>("a command is needed; `nybble --help` lists them");
  } catch (const CLI::Success& request) {
    app.exit(request);  // prints the help or the version
  } catch (const CLI::ParseError& error) {
    const std::vector<CLI::App*> chosen = app.get_subcommands();
    fail<UsageError>("{}; see `nybble {}--help`", error.what(), chosen.empty() ? "" : chosen[0]->get_name() + " ");
  }
  if (std::fflush(stdout) != 0) throw std::system_error(errno, std::generic_category(), "cannot write the output");
}

int report(std::string_view message, int status) {
  static_cast<void>(std::fflush(stdout));  // so that the error comes last
  print_error(message);
  return status;
}

}  // namespace
}  // namespace nybble::cli

int main(int argc, char** argv) {
  using namespace nybble::cli;
  static_cast<void>(std::signal(SIGXFSZ, SIG_IGN));  // a write past the size limit then fails, and is cleaned up
  try {
    run(argc, argv);
    return 0;
  } catch (const UsageError& error) {
    return report(error.what(), wrong_call);
  } catch (const std::bad_alloc&) {
    return report("out of memory", failed_job);
  } catch (const std::exception& error) {
    return report(error.what(), failed_job);
  }
}
