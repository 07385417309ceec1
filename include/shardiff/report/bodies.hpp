#pragma once

#include "shardiff/config/json.hpp"
#include "shardiff/report/entries.hpp"
#include "shardiff/trace/step_judgement.hpp"

// What each kind of report holds besides the fields that all have.
namespace shardiff {

// ---- run and check

struct LayerEntry {
  std::string name{};
  std::string kind{};
  Outcome verdict{};
  bool inherited = false;
  double input_difference = 0;
  double output_difference = 0;
};

struct JumpEntry {
  std::optional<std::string> after{};
  std::string before{};
  std::string tensor{};
  Phase pass{};
  double from = 0;
  double to = 0;
  std::optional<double> factor{};
};

struct CountEntry {
  Index compared = 0;
  Index total = 0;
};

struct CoverageEntry {
  CountEntry modules{};
  CountEntry parameters{};
  CountEntry gradients{};
  CountEntry updates{};
  double sensitivity = 0;
};

// Which parts of a tensor are wrong, along one axis, with a label for each strip of a WrongMap.
struct FaultMap {
  std::string axis{};
  Index extent = 0;
  Strings labels{};
  Strings strips{};
};

// What happens on the first line of a report's source.
struct LineEntry {
  FaultSource::Kind kind{};
  std::string operator_name{};
};

struct FaultPlace {
  std::string module{};  // or loss, gradients, clip or optimizer
  std::string class_name{};
  std::string tensor{};
  StepPass pass{};
  Index step = 1;
  std::vector<Index> ranks{};
  std::string rows{};
  std::string columns{};
  std::optional<double> difference{};
  std::optional<double> factor{};
  std::string observation{};
  std::vector<FaultMap> maps{};
  std::optional<LineEntry> line{};
};

struct SourceEntry {
  std::string side{};
  std::string file{};
  Index line = 0;
  std::string function{};
};

struct LostTwin {
  std::string side{};
  std::string what{};
  Strings modules{};
  std::string line{};
  std::string reason{};
};

struct PlainRunEntry {
  std::string side{};
  Index tensors = 0;
  double sensitivity = 0;
};

struct StepEntry {
  bool twins = false;
  Index steps = 0;
  std::optional<FaultPlace> fault{};
  std::vector<EndResult> results{};
  std::vector<LostTwin> lost_twins{};
  Index near_ties = 0;
  std::vector<DepthPoint> depth{};
  std::optional<RoundingAccount> rounding{};
  std::vector<PlainRunEntry> plain_runs{};
  std::string algos_command{};  // if the bits first part in a GEMM
  std::vector<PairedWeights> mapping{};
  std::optional<SharedTokens> tokens{};
  std::optional<LogProbabilityGap> log_probabilities{};
};

struct TrialsEntry {
  Index count = 0;
  Index bits_differ = 0;
  Index failed = 0;
  Index faulty = 0;
  Index failed_by_rounding = 0;
  double rate = 0;
  std::array<double, 2> interval{};
  std::optional<Index> failing_seed{};
  Index reported_seed = 0;
  std::map<std::string, Index> failed_by_tensor{};
};

struct RemedyEntry {
  std::string flags{};
  Json settings{};
  Strings equal{};
  bool all = false;
};

struct ShrunkEntry {
  std::string from{};
  Index runs = 0;
  std::string command{};
};

struct JudgedBody {
  std::vector<JudgedEntry> tensors{};
  std::optional<bool> one_side{};
  std::optional<std::vector<LayerEntry>> layers{};  // if the operator is a chain of them
  std::optional<std::string> first_different{};
  std::optional<std::string> first_faulty{};
  std::optional<JumpEntry> jump{};
  std::vector<GemmEntry> gemms{};
  Index shared_inaccuracies = 0;
  std::optional<CoverageEntry> coverage{};
  std::optional<StepEntry> step{};
  std::optional<std::vector<SourceEntry>> source{};
  std::optional<bool> inject_changed_bits{};
  std::optional<TrialsEntry> trials{};
  std::optional<std::vector<RemedyEntry>> remedies{};
  std::optional<ShrunkEntry> shrunk{};
};

// A case of a config that could not be run.
struct NotRunBody {
  std::string message{};
  std::vector<JudgedEntry> tensors{};  // always empty
};

struct NormsEntry {
  double ratio = 0;
  double rounding_limit = 0;
  std::vector<CauseEntry> candidates{};
};

struct NormsBody {
  NormsEntry norms{};
};

// ---- compare

struct ComparedBody {
  std::vector<ComparedEntry> tensors{};
  Strings only_expected{};
  Strings only_actual{};
  Index unmatched = 0;
  std::string expected_format{};  // of a checkpoint
  std::string actual_format{};
};

// ---- algos

struct ClassEntry {
  std::string hash{};
  Outcome verdict{};
  double rms_sigmas = 0;
  std::optional<double> best_us{};
  Strings algorithms{};
  bool narrow_partials = false;
  Strings problems{};
  std::string schedule{};
};

struct FailureEntry {
  std::optional<std::string> algorithm{};
  std::string reason{};
};

struct StudiedGemm : GemmEntry {
  std::optional<std::string> heuristic{};
  std::vector<ClassEntry> classes{};
  Strings cut_off{};
  Index refused = 0;
  std::vector<FailureEntry> failed{};
};

struct AnswerEntry {
  std::string pass{};
  bool split_sum = false;
  bool same_class = false;
  std::optional<bool> compared{};
  std::optional<std::string> algo{};
  std::optional<double> cost{};
  std::optional<std::string> nearby{};
  std::string text{};
  // Of two captures: the modules that have this GEMM, and its shapes, the whole's first.
  Strings layers{};
  Strings shapes{};
};

struct AlgorithmsBody {
  bool exhaustive = false;
  std::vector<StudiedGemm> gemms{};
  std::vector<AnswerEntry> answers{};
};

struct LoggedEntry : GemmEntry {
  std::string problem{};
  std::string dtype{};
  Strings settings{};
  Index calls = 0;
  std::string schedule{};
  std::string command{};
};

struct LogChange {
  std::string problem{};
  std::string what{};
  Strings first{};
  Strings second{};
};

struct LogBody {
  Strings logs{};
  std::vector<LoggedEntry> gemms{};
  std::optional<Index> compared{};
  std::optional<std::vector<LogChange>> changed{};  // if there are two logs
};

// ---- sweep

struct AxisCounts {
  std::string axis{};
  Json value{};
  Entries<Index> counts{};
};

struct ListedCase {
  Json point{};
  Outcome verdict{};
  std::string cause{};
  std::string tolerance{};
};

struct GridEntry {
  std::string row_axis{};
  std::string column_axis{};
  Strings columns{};
  Entries<Entries<Outcome>> cells{};
};

struct SweepBody {
  Index cases = 0;
  Entries<Index> counts{};
  std::vector<AxisCounts> by_axis{};
  std::vector<ListedCase> listed{};
  std::optional<GridEntry> grid{};
};

// ---- diff, replay and doctor

// The settings that are not the same everywhere, each with its value in every environment.
using DifferingSettings = Entries<std::vector<std::optional<std::string>>>;

struct CaseChange {
  std::string name{};
  Strings tensors{};
  std::vector<Strings> groups{};
  Strings verdicts{};
  bool verdict_changed = false;
};

struct DiffBody {
  Strings sources{};
  Index compared = 0;
  Index bits_changed = 0;
  Index verdicts_changed = 0;
  std::vector<CaseChange> changes{};
  std::vector<Strings> agree{};
  DifferingSettings environments{};
  Strings outliers{};
};

struct ReplayedResult {
  std::string name{};
  std::string unsharded{};  // same, changed or declined
  std::string sharded{};
};

struct ReplayBody {
  std::vector<ReplayedResult> replayed{};
  std::array<Outcome, 2> verdicts{};
  DifferingSettings environments{};
};

struct CheckEntry {
  std::string name{};
  std::string status{};
  std::string detail{};
};

struct VectorsEntry {
  Index files = 0;
  Index cases = 0;
  Index matched = 0;
};

struct DoctorBody {
  std::vector<CheckEntry> checks{};
  Entries<Strings> capabilities{};
  std::optional<VectorsEntry> vectors{};
};

}  // namespace shardiff
