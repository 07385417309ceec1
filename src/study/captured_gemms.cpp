// The GEMMs of two captures, each whole with its shards.
#include "captured_gemms.hpp"

#include <algorithm>
#include <filesystem>

#include "gemm_split.hpp"
#include "shardiff/backend/cuda/cublas_log.hpp"
#include "shardiff/backend/worker/worker.hpp"
#include "shardiff/capture/capture.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/progress.hpp"
#include "shardiff/ops/registry.hpp"
#include "shardiff/report/command_line.hpp"
#include "shardiff/report/findings.hpp"
#include "shardiff/report/outcome.hpp"
#include "shardiff/report/privacy.hpp"
#include "shardiff/study/experiment.hpp"
#include "shardiff/study/sweep.hpp"
#include "shardiff/trace/gemm_pairs.hpp"

namespace shardiff {
namespace {

// The pass of a linear layer that has its operands so.
std::optional<Pass> layout_of(const GemmShape& shape) {
  constexpr std::array kLayouts{"NT", "NN", "TN"};
  const auto* found = std::ranges::find(kLayouts, shape.transposes);
  if (found == kLayouts.end() || shape.batch > 1) return std::nullopt;
  return static_cast<Pass>(found - kLayouts.begin());
}

// A layer that stores its weight transposed has a forward pass with another pass's layout.
Pass pass_of(const GemmPair& pair) {
  if (!pair.is_backward) return Pass::forward;
  return layout_of(pair.whole) == Pass::grad_weight ? Pass::grad_weight : Pass::grad_input;
}

std::string dtype_flag(const GemmShape& shape) {
  return std::string(name_of(parse_dtype(shape.dtype)));
}

bool can_be_run(const GemmPair& pair) {
  const GemmShape& whole = pair.whole;
  const auto is_part = [&](const GemmShape& each) {
    return each.m <= whole.m && each.n <= whole.n && each.k <= whole.k && each.batch == 1 &&
           each.dtype == whole.dtype && (each.k < whole.k) == (pair.shards.front().k < whole.k);
  };
  return layout_of(whole) && whole.dtype != "float64" && !pair.shards.empty() &&
         std::ranges::all_of(pair.shards, is_part);
}

// Layers with the same shapes share one study.
struct GemmCase {
  GemmPair pair;
  Strings layers;
};

struct GemmCases {
  std::vector<GemmCase> cases;
  Strings left_out;
};

GemmCases cases_of(const std::vector<GemmPair>& pairs) {
  GemmCases all;
  const auto add_once = [](Strings& names, const std::string& name) {
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  };
  for (const GemmPair& pair : pairs) {
    if (!can_be_run(pair)) {
      add_once(all.left_out, shown_name(pair.module));
      continue;
    }
    auto same = std::ranges::find_if(all.cases, [&](const GemmCase& each) {
      return each.pair.is_backward == pair.is_backward && each.pair.whole == pair.whole &&
             each.pair.shards == pair.shards;
    });
    if (same == all.cases.end()) same = all.cases.insert(same, {pair, {}});
    add_once(same->layers, shown_name(pair.module));
  }
  return all;
}

// A linear layer that has this product.
Json layer_settings(const GemmPair& pair, Pass pass) {
  const GemmShape& whole = pair.whole;
  const std::array<std::array<Index, 3>, 3> sizes{
      {{whole.m, whole.k, whole.n}, {whole.m, whole.n, whole.k}, {whole.k, whole.n, whole.m}}};
  const auto [tokens, in, out] = sizes[static_cast<std::size_t>(pass)];
  const auto bias = [](const GemmShape& shape) { return shape.has_bias ? "fused" : "separate"; };
  return {{"op", "column-linear"},
          {"tokens", tokens},
          {"in", in},
          {"out", out},
          {"ranks", 1},
          {"dtype", dtype_flag(whole)},
          {"bias", bias(pair.shards.front())},
          {"unsharded", Strings{fmt::format("bias={}", bias(whole))}}};
}

// A whole's last rows or columns may get other bits than its first, so a shard is tried at both.
GemmSplit split_of(const GemmPair& pair, Pass pass, const Experiment& experiment) {
  const Case& config = experiment.config();
  GemmSplit split(config, pass,
                  make_operands(experiment.op().runnable().operands(config), config, {}));
  const GemmShape& whole = pair.whole;
  const GemmShape& first = pair.shards.front();
  const GemmShape& last = pair.shards.back();
  split.shards = {{{0, first.m}, {0, first.n}, {0, first.k}}};
  if (first != last || (last.k == whole.k && last.m * last.n < whole.m * whole.n))
    split.shards.push_back(
        {{whole.m - last.m, last.m}, {whole.n - last.n, last.n}, {whole.k - last.k, last.k}});
  return split;
}

Report study_case(const GemmCase& each, const Json& settings, const AlgosRequest& request) {
  const Pass pass = layout_of(each.pair.whole).value_or(Pass::forward);
  const Experiment experiment(
      overlaid(overlaid({{"timeout", 10}}, settings), layer_settings(each.pair, pass)),
      make_isolated_backend);
  const double seconds = request.budget.value_or(request.exhaustive ? HUGE_VAL : kSecondsForGemm);
  AlgorithmStudy study;
  split_of(each.pair, pass, experiment)
      .study(experiment.backend(), {request.exhaustive, seconds}, [] { return ""; }, study);
  Report report = experiment.start_report("algos");
  sum_up_classes(study, report.simulated.value_or(false));
  AlgorithmsBody& body = add_algorithms(report, study);
  body.exhaustive = request.exhaustive;
  for (auto& gemm : body.gemms) gemm.layer = each.layers.front();
  AnswerEntry& answer = body.answers.front();
  answer.pass = word_for(pass_of(each.pair));
  answer.layers = each.layers;
  for (const auto& gemm : body.gemms)
    answer.shapes.push_back(fmt::format("{}x{}x{}", gemm.m, gemm.n, gemm.k));
  for (CauseEntry& cause : report.causes) cause.tensors = each.layers;
  return report;
}

void merge(const Report& part, Report& whole) {
  const auto append = [](auto& all, const auto& more) {
    all.insert(all.end(), more.begin(), more.end());
  };
  const auto* own = part.as<AlgorithmsBody>();
  if (own == nullptr) throw InputError("--dir holds another kind of report. Give another");
  append(std::get<AlgorithmsBody>(whole.body).gemms, own->gemms);
  append(std::get<AlgorithmsBody>(whole.body).answers, own->answers);
  append(whole.causes, part.causes);
  append(whole.missing, part.missing);
  for (const std::string& note : part.notes) {
    if (std::ranges::count(whole.notes, note) == 0) whole.notes.push_back(note);
  }
  whole.verdict = std::max(whole.verdict, part.verdict);
  whole.environment = part.environment;
  whole.simulated = part.simulated;
}

// Those of PyTorch's switches that steer a GEMM. The user's flags come first.
Json with_settings_of(const Capture& capture, const Json& flags) {
  const auto is = [&](const char* key, const char* value) {
    return capture.settings.value(key, "") == value;
  };
  Json settings = Json::object();
  if (is("fp32_precision", "tf32") || is("allow_tf32", "True")) settings["tf32"] = true;
  if (is("allow_bf16_reduced_precision_reduction", "False"))
    settings["reduced-precision-reduction"] = false;
  return overlaid(settings, flags);
}

std::string logged_algorithms(const std::string& folder, const GemmShape& shape) {
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder.empty() ? "." : folder)) {
    if (!name_matches("cublaslt*.log", entry.path().filename().string())) continue;
    try {
      for (const LoggedGemm& gemm : read_cublas_log(entry.path()).gemms) {
        if (std::tie(gemm.m, gemm.n, gemm.k, gemm.batch) ==
                std::tie(shape.m, shape.n, shape.k, shape.batch) &&
            gemm.input_type == dtype_flag(shape) &&
            gemm.transposes == std::string(shape.transposes.rbegin(), shape.transposes.rend()))
          names.insert(gemm.algorithm());
      }
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): that process ran no GEMM
    }
  }
  return joined({names.begin(), names.end()}, " or ");
}

}  // namespace

Report captured_algos_report(const std::array<std::string, 2>& folders, const Json& flags,
                             const AlgosRequest& request, const std::string& results_folder) {
  std::array captures{read_capture(capture_files(folders[0])),
                      read_capture(capture_files(folders[1]))};
  auto& [full, sharded] = captures;
  if (!full.graph || !sharded.graph || full.graph->gemms.empty() || sharded.graph->gemms.empty())
    throw InputError("{} lists no GEMM. Capture it again, with twins",
                     folders[full.graph && !full.graph->gemms.empty() ? 1 : 0]);
  const GemmCases all = cases_of(pair_gemms(*full.graph, *sharded.graph));
  const Json settings = with_settings_of(sharded, flags);
  Report report = new_report("algos", typed_settings(settings), {});
  report.verdict = all.cases.empty() ? Outcome::inconclusive : Outcome::identical;
  report.problem = fmt::format("algos  {}  {}", counted(std::ssize(all.cases), "distinct GEMM"),
                               counted(std::ssize(sharded.ranks), "rank"));
  report.body.emplace<AlgorithmsBody>().exhaustive = request.exhaustive;
  Json cases = Json::array();
  for (const auto& [pair, layers] : all.cases) {
    const GemmShape& last = pair.shards.back();
    cases.push_back({layer_settings(pair, layout_of(pair.whole).value_or(Pass::forward)),
                     pair.whole.transposes, Shape{last.m, last.n, last.k}, layers});
  }
  const Json description = {{"flags", settings},
                            {"gemms", cases},
                            {"exhaustive", request.exhaustive},
                            {"budget", request.budget.value_or(-1)}};
  const auto run = [&](Index number) { return study_case(all.cases[number], settings, request); };
  for (const Report& part : run_resumably(description, std::ssize(all.cases), run, results_folder))
    merge(part, report);
  if (all.cases.empty())
    report.missing.push_back(
        {"No GEMM of the unsharded capture has a shard that could be run",
         "Give the unsharded capture first, and make the modules' names agree."});
  if (!all.left_out.empty())
    add_notes(report,
              {fmt::format("Batched products, and those that the ranks do not compute a part of, "
                           "were left out. They are in {}.",
                           listed(all.left_out, 3))});
  return report;
}

void add_first_gemm(const StepGraph& reference, StepGraph& candidate, const StepJudgement& step,
                    const std::array<std::string, 2>& folders, Report& report) {
  const auto parting = step.rounding ? step.rounding->first_place : std::nullopt;
  auto& body = std::get<JudgedBody>(report.body);
  if (!parting || !body.step) return;
  for (const GemmPair& pair : pair_gemms(reference, candidate)) {
    const Pass pass = pass_of(pair);
    if (pair.module != parting->module || pair.is_backward != parting->is_backward ||
        !can_be_run(pair) || (pass == Pass::grad_weight) != parting->is_of_parameter)
      continue;
    for (const std::size_t side : {kReference, kCandidate}) {
      const GemmShape& shape = side == kReference ? pair.whole : pair.shards.front();
      body.gemms.push_back({word_for(pass), kSideNames[side], shape.m, shape.n, shape.k,
                            logged_algorithms(folders[side], shape), shown_name(pair.module)});
    }
    body.step->algos_command =
        shell_command({"shardiff", "algos", public_path(folders[0]), public_path(folders[1])});
    return;
  }
}

}  // namespace shardiff
