#include <filesystem>

#include "command.hpp"
#include "process.hpp"
#include "shardiff/backend/worker/worker.hpp"
#include "shardiff/io/exit.hpp"
#include "shardiff/io/output_file.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/report/report.hpp"

namespace shardiff {
namespace {

std::string overview(const std::vector<Command>& commands) {
  std::string text =
      "shardiff says whether a sharded result differs from the unsharded one by rounding or by a "
      "bug.\n\nUsage: shardiff COMMAND [FLAGS]\n\n";
  for (const auto& command : commands)
    text += fmt::format("  {:16}{}\n", command.name, command.summary);
  return text +
         "\nWhy does my script's loss differ on two ranks?\n"
         "  shardiff verify -- torchrun --nproc-per-node 2 train.py\n"
         "\nHow far may a sharded layer of this shape differ?\n"
         "  shardiff run row-linear --in 4096 --out 1024 --ranks 8 --dtype bf16\n\n"
         "shardiff COMMAND --help lists a command's flags.\n"
         "Exit status: 0 passed, 1 found a fault or a change, 2 bad input, 3 backend missing or "
         "failed,\n4 inconclusive.\n";
}

int dispatch(Strings words) {
  const std::vector<Command> commands = all_commands();
  if (words.empty()) throw InputError("no command was given. shardiff --help lists them");
  if (words.size() == 2 && words[0] == "help") words = {words[1], "--help"};
  if (words[0] == "--help" || words[0] == "-h" || words[0] == "help") {
    write_file("-", overview(commands));
    return 0;
  }
  if (words[0] == kWorkerArgument) {
    serve_as_worker();
    return 0;
  }
  if (words[0] == "record") {
    throw InputError("record runs inside your Python: python -m shardiff {}", joined(words, " "));
  }
  if (words[0] == "--version") {
    write_file("-", fmt::format("shardiff {}\n", shardiff_version()));
    return 0;
  }
  Strings names;
  for (const auto& command : commands) {
    names.push_back(command.name);
    if (command.name != words[0]) continue;
    const auto arguments = parse_arguments(command, words);
    return arguments ? command.run(*arguments) : 0;
  }
  throw InputError("unknown command '{}'.{} shardiff --help lists them", words[0],
                   suggestion(words[0], names));
}

}  // namespace

std::vector<Command> all_commands() {
  return {verify_command(), run_command(),    check_command(),          compare_command(),
          algos_command(),  sweep_command(),  diff_command(),           replay_command(),
          show_command(),   doctor_command(), capture_script_command(), completion_command()};
}

}  // namespace shardiff

int main(int argc, char** argv) {
  using shardiff::exit_with_error;
  try {
    shardiff::prepare_process();
    return shardiff::finish_process(shardiff::dispatch({argv + 1, argv + argc}));
  } catch (const shardiff::BackendError& error) {
    exit_with_error(3, error.what());
  } catch (const shardiff::Error& error) {
    exit_with_error(2, error.what());
  } catch (const std::bad_alloc&) {
    exit_with_error(2, "out of memory: use smaller sizes, or raise the limit");
  } catch (const shardiff::Json::exception& error) {
    exit_with_error(
        2,
        fmt::format("a config, report or capture lacks a field, or has one of the wrong type: {}",
                    error.what()));
  } catch (const std::filesystem::filesystem_error& error) {
    exit_with_error(2, error.what());
  } catch (const std::exception& error) {
    exit_with_error(3, fmt::format("unexpected failure: {}", error.what()));
  }
}
