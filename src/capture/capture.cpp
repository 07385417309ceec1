#include "shardiff/capture/capture.hpp"

#include <algorithm>
#include <filesystem>
#include <set>
#include <utility>

#include "read_graph.hpp"
#include "shardiff/io/tensor_file.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/ops/clip/formula.hpp"
#include "shardiff/ops/clip/settings.hpp"
#include "shardiff/ops/linear/formula.hpp"
#include "shardiff/ops/norm/formula.hpp"

namespace shardiff {
namespace {

constexpr int kCaptureFormat = 3;

FormulaPointer formula_from(const Json& entry) {
  const std::string kind = entry.at("kind");
  if (kind == "linear") return shared_formula(LinearFormula{});
  if (kind == "layernorm" || kind == "rmsnorm")
    return shared_formula(NormFormula(kind == "layernorm", entry.value("eps", 0.0)));
  if (kind == "clip")
    return shared_formula(ClipFormula(entry.value("max_norm", 1.0),
                                      parse_word<NormType>(entry.value("norm_type", "2"))));
  throw InputError("a captured layer is of the unknown kind '{}'. Use a newer shardiff", kind);
}

Layer layer_from(const Json& entry) {
  return {.name = entry.at("name"),
          .prefix = plain_text(entry.at("name")) + '/',
          .formula = formula_from(entry),
          .autocast = parse_dtype(entry.value("autocast", "fp64"))};
}

std::string hint_for_no_capture(const std::string& folder) {
  Strings inner;
  bool has_other_ranks = false;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (std::error_code ignored; std::filesystem::exists(rank_file(entry.path(), 0), ignored))
      inner.push_back(entry.path());
    has_other_ranks = has_other_ranks || name_matches("rank*.safetensors", entry.path().filename());
  }
  std::ranges::sort(inner);
  if (has_other_ranks) return "Did rank 0 finish, and are all nodes' files in this folder?";
  if (std::filesystem::is_empty(folder))
    return "It is empty: did the script fail before its model ran?";
  const std::string hint = "Give the folders that record or capture() wrote";
  return inner.empty() ? hint + ". For checkpoints, use shardiff compare"
                       : hint + ", such as " + listed(inner, 2);
}

std::optional<Missing> why_incomplete(const Json& manifest, std::size_t rank) {
  if (const auto found = manifest.find("incomplete"); found != manifest.end())
    return Missing{fmt::format("rank {} {}", rank, plain_text(found->at("what"))),
                   plain_text(found->at("remedy"))};
  if (!manifest.contains("raised")) return std::nullopt;
  return Missing{
      fmt::format("rank {} raised {} before it ended", rank, plain_text(manifest["raised"])),
      "Fix that error, and capture again. An assertion on the results belongs after the capture."};
}

// Refuses files that are not the ranks of one run, each once.
class RunCheck {
 public:
  void add(const Json& manifest, const std::string& path) {
    const auto rank = std::ssize(paths_);
    paths_.push_back(path);
    if (const auto own = manifest.value("rank", rank); own != rank)
      throw InputError("{} was written by rank {}. Copy each rank's file under its own name", path,
                       own);
    const auto [first, is_new] =
        ranks_.try_emplace(manifest.value("global_rank", rank), paths_.back());
    if (!is_new)
      throw InputError("{} and {} were written by the same rank. Copy each rank's own file",
                       first->second, path);
    const auto number = manifest.value("number", Index{0});
    if (number != number_.value_or(number))
      throw InputError("{} and {} are from different captures. Did every rank begin each one?",
                       paths_.front(), path);
    number_ = number;
    // It is null on a rank that could not ask the others, and absent before runs had one.
    const Json run = manifest.value("run", Json(""));
    if (run.is_null()) return;
    if (!run_) run_ = {run, path};
    if (run != run_->first)
      throw InputError("{} and {} are from different runs. Capture again, into an empty folder",
                       run_->second, path);
  }

  [[nodiscard]] std::string run() const { return run_ ? run_->first : ""; }

 private:
  Strings paths_;
  std::map<Index, std::string> ranks_;
  std::optional<Index> number_;
  std::optional<std::pair<std::string, std::string>> run_;  // with the first file that has it
};

void keep_what_every_rank_has(Capture& capture) {
  const auto on_every_rank = [ranks = capture.ranks](const std::string& name) {
    return std::ranges::all_of(ranks, [&](const TensorMap& rank) { return rank.contains(name); });
  };
  for (auto& rank : capture.ranks)
    std::erase_if(rank, [&](const auto& entry) { return !on_every_rank(entry.first); });
  std::erase_if(capture.layers, [&](const Layer& layer) {
    return !on_every_rank(layer.prefix + "output") &&
           names_after(layer.prefix + "clipped.", capture.ranks.front()).empty();
  });
}

// `seen` holds the names of the layers that earlier ranks had.
void add_manifest(const Json& manifest, const std::string& path, std::size_t world,
                  std::set<std::string>& seen, Capture& capture) {
  if (manifest.at("format") > kCaptureFormat)
    throw InputError("{} is in a newer capture format. Use a newer shardiff", path);
  if (manifest.at("world") != world) {
    const auto written = manifest["world"].get<Index>();
    throw InputError("{} is from a run with {}, and its folder has {}. {}", path,
                     counted(written, "rank"), world,
                     std::cmp_less(world, written)
                         ? "Did every rank finish, and are all nodes' files in this folder?"
                         : "The others are from another run: capture into an empty folder");
  }
  for (const auto& entry : manifest.at("layers")) {
    const bool is_sampled = entry.value("sampled", false);
    if (seen.insert(entry.at("name")).second)
      (is_sampled ? capture.sampled_layers : capture.layers).push_back(layer_from(entry));
  }
  capture.left_out = std::max(capture.left_out, manifest.value("left_out", Index{0}));
  for (const auto& [name, layout] : manifest.at("layouts").items())
    capture.layouts[name] = parse_layout(layout);
  capture.only = manifest.value("only", Strings{});
  for (const auto& [key, all] :
       {std::pair{"unseen", &capture.unseen}, {"skipped", &capture.skipped}}) {
    for (const std::string& name : manifest.value(key, Strings{})) {
      if (std::ranges::count(*all, name) == 0) all->push_back(name);
    }
  }
  if (!capture.incomplete) capture.incomplete = why_incomplete(manifest, capture.ranks.size());
  if (capture.layers.empty() && !capture.incomplete && !manifest.contains("step"))
    throw InputError("{} lists no layer. Capture it again", path);
  if (capture.ranks.empty()) {
    capture.settings = manifest.at("settings");
    capture.notes = manifest.value("notes", Strings{});
  }
}

// Moves the summaries out of the tensors, and gives the rest the names that they share.
void add_step(Json& manifest, const std::string& path, TensorMap& tensors, Capture& capture) {
  const bool has_step = manifest.at("format") > 1;
  if (!capture.ranks.empty() && capture.graph.has_value() != has_step)
    throw InputError("{} is in another capture format than rank 0. Capture again", path);
  if (!has_step) return;
  try {
    StepGraph& graph = capture.graph ? *capture.graph : capture.graph.emplace();
    auto nodes =
        manifest["format"] == 2 ? upgrade_format_2(manifest.at("step")) : read_nodes(tensors);
    add_rank(graph, manifest, std::move(nodes), tensors);
    add_plain_run(graph, manifest["step"], path);
    std::erase_if(tensors, [](const auto& entry) { return entry.first.starts_with('/'); });
    for (const auto& [name, stored] : manifest.at("aliases").items()) {
      if (!tensors.contains(stored))
        throw InputError("it lacks the tensor '{}'", plain_text(stored));
      tensors[name] = tensors[stored];
    }
  } catch (const InputError& error) {
    throw InputError("{} is damaged: {}. Capture it again", path, error.what());
  }
}

}  // namespace

Strings capture_files(const std::string& folder) {
  if (!std::filesystem::is_directory(folder))
    throw InputError("{} is not a folder. Give the folders that record or capture() wrote", folder);
  Strings files;
  for (Index rank = 0; std::filesystem::exists(rank_file(folder, rank)); ++rank)
    files.push_back(rank_file(folder, rank));
  if (files.empty())
    throw InputError("{} has no rank0.safetensors. {}", folder, hint_for_no_capture(folder));
  if (std::ssize(files) > kMaxRanks)
    throw InputError("{} has {} ranks; the limit is {}", folder, files.size(), kMaxRanks);
  return files;
}

Capture read_capture(const Strings& files) {
  Capture capture;
  std::set<std::string> seen;
  RunCheck run;
  for (const auto& path : files) {
    TensorFile file = read_tensor_file(path);
    if (!file.metadata.contains("shardiff"))
      throw InputError("{} is not a capture. For plain tensor files, use check OP FULL RANK...",
                       path);
    try {
      Json manifest = parse_json(file.metadata["shardiff"], path);
      add_manifest(manifest, path, files.size(), seen, capture);
      add_step(manifest, path, file.tensors, capture);
      run.add(manifest, path);
    } catch (const Json::exception& error) {
      throw InputError("the list of layers in {} is damaged ({}). Capture it again", path,
                       error.what());
    }
    capture.ranks.push_back(std::move(file.tensors));
  }
  if (capture.graph) link_graph(*capture.graph);
  capture.run = run.run();
  if (capture.incomplete) keep_what_every_rank_has(capture);
  return capture;
}

}  // namespace shardiff
