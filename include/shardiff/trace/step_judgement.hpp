#pragma once

#include "shardiff/judge/judgement.hpp"
#include "shardiff/trace/evidence.hpp"

// The verdict on two captured training steps, as plain data. Steps count from 1.
namespace shardiff {

enum class StepPass : std::uint8_t { start, forward, backward, update };
template <>
inline Strings spellings<StepPass>() {
  return {"start", "forward", "backward", "update"};
}

// Which parts of a tensor are wrong, along one axis.
struct WrongMap {
  struct Strip {
    std::optional<IndexKind> of;  // a rank or a sequence, or else the whole tensor
    Index number = 0;
    // For each run of indices: 0 to 9 for the share of them that is wrong, or a dot if the strip
    // has none of them.
    std::string cells;
  };
  IndexKind axis{};
  Index extent = 0;
  std::vector<Strip> strips{};
};

// The code that first made a wrong value.
struct FaultSource {
  enum class Kind : std::uint8_t {
    differs,    // both sides run this operator, and from equal inputs it gives other results
    region,     // the results agree before it, and could not be compared from it on
    last,       // it made the wrong tensor, and nothing before it was found to differ
    first_use,  // of a value that lacks something
    loss,       // its last operator, which gives it its scale
    update,     // where it begins
    call,       // of a module, where the capture has no operators
    use,        // it is the fault itself, as a read before a wait is
    compiled,   // it calls the compiled code
  };
  Kind kind{};
  std::string operator_name{};
  std::array<std::vector<SourceFrame>, 2> frames{};  // of each side, the innermost first
};

template <>
inline Strings spellings<FaultSource::Kind>() {
  return {"differs", "region", "last", "first-use", "loss", "update", "call", "use", "compiled"};
}

// Where a fault first shows. Rows and columns are those of the reference's tensor.
struct StepFault {
  Place place{};
  std::string tensor{};
  StepPass pass{};
  Index step = 1;
  std::vector<Index> ranks{};
  std::vector<Selection> rows{};  // tokens may be followed by their sequences
  std::optional<Selection> columns{};
  std::optional<double> difference{};  // relative
  std::optional<double> factor{};      // if that is all that differs
  std::optional<seen::Any> observation{};
  std::vector<WrongMap> maps{};
  std::optional<StepCause> cause{};
  std::size_t side = kCandidate;
  std::string class_name{};
  std::optional<FaultSource> source{};
  Verdict verdict = Verdict::defect;
};

// How far apart the two sides are in one module's tensor, relative to its size.
struct DepthPoint {
  std::string tensor{};
  StepPass pass{};
  std::optional<double> twins{};
  std::optional<double> real{};
};

struct ErrorSource {
  std::string module{};  // as it is shown, with * for a layer's number
  StepPass pass{};
  double share = 0;
};

// Why two runs whose twins agree have other bits. All of it is of the first step.
struct RoundingAccount {
  struct FirstPlace {
    std::string module;
    bool is_backward;
    bool is_of_parameter;
  };
  std::optional<std::string> first_different{};  // a tensor
  std::optional<FirstPlace> first_place{};       // if a module has made that
  std::vector<ErrorSource> sources{};
  std::string measured_on{};       // gradients or outputs
  std::array<double, 2> errors{};  // of each side against its twins, relative
  std::optional<std::string> more_accurate{};
  std::map<std::string, double> tolerances{};  // on the norm, for loss, outputs and gradients
  Strings all_noise{};                         // gradients that no tolerance covers
};

// Parameters of two implementations that have the same values.
struct PairedWeights {
  // `by_use` and `in_order` are for those whose values could be another's, as a constant's are.
  enum class How : std::uint8_t {
    fused,
    split,
    transposed,
    interleaved,
    stacked,
    padded,
    offset,
    by_use,
    in_order
  };
  std::string name{};  // of their end results
  std::array<Strings, 2> names{};
  std::vector<How> how{};
  std::string order{};  // of the reference's rows in the first piece, if they are interleaved
};

template <>
inline Strings spellings<PairedWeights::How>() {
  return {"fused",  "split",  "transposed", "interleaved", "stacked",
          "padded", "offset", "by-use",     "in-order"};
}

// Tokens are counted by their contexts, so a prefix that several sequences have counts once.
struct SharedTokens {
  Index shared = 0;
  Index results = 0;  // of those, the ones for which both sides return something
  std::array<Index, 2> own{};
  Index lacking_sequences = 0;          // of the reference's
  std::array<bool, 2> lacks_decoded{};  // a side decodes, and none of those tokens is shared
  bool both_sample = false;
};

enum class OperatorKind : std::uint8_t {
  head,
  linear,
  attention,
  norm,
  residual,
  rotary,
  collective,
  other
};
template <>
inline Strings spellings<OperatorKind>() {
  return {"output-layer", "linear", "attention",  "norm",
          "residual",     "rotary", "collective", "element-wise"};
}

struct OperatorShare {
  OperatorKind kind{};
  double share = 0;  // of the gap's square, and so of the divergence
};

struct RouterFlips {
  struct Flip {
    Index pass = 0;  // from 1
    Index row = 0;
    std::vector<Index> real{};
    std::vector<Index> twin{};
  };
  std::string side{};
  std::string module{};
  Index count = 0;
  std::vector<Flip> first{};
};

// Of the real values. Each mean is over tokens as the model would draw them.
struct LogProbabilityGap {
  Index tokens = 0;
  double mean = 0;
  double largest = 0;
  double divergence = 0;
  std::array<double, 2> errors{};  // each side's mean distance from its twins
  std::optional<std::string> nearer{};
  std::vector<OperatorShare> shares{};
  std::vector<RouterFlips> flips{};
};

struct EndResult {
  std::string name{};
  ResultKind kind{};
  Index step = 1;
  Verdict verdict = Verdict::identical;
  double difference = 0;
  double limit = 0;
  // Both are relative to what a fault would change. It has none if it is truly zero.
  struct Tested {
    double limit;
    double difference;
  };
  std::optional<Tested> tested{};
};

// Rounding entered the twins there.
struct TwinLoss {
  std::size_t side;
  StepEvent::Kind kind;
  std::string what;
  std::vector<std::optional<std::string>> modules;
  std::string dtype{};
  std::optional<SourceFrame> line{};
  std::string reason{};
  double rounding = 0;  // of a table
};

// A kernel whose twins came from its wide form, and how small a factor on it would have shown.
struct FormedKernel {
  std::string name;
  EndResult::Tested tested;
};

// Compiled code, held to the twins of its source.
struct PlainRun {
  std::size_t side = kCandidate;
  Index tensors = 0;
  double sensitivity = 0;
};

struct Compared {
  Index compared = 0;
  Index total = 0;
};

struct StepJudgement {
  Verdict verdict = Verdict::identical;
  bool has_twins = false;
  Index steps = 0;
  std::optional<StepFault> fault;
  std::optional<StepFault> allowed_fault;  // by --allow
  std::optional<Place> faulty_layer;       // with no fault in the graph, if its sigmas show one
  std::optional<FaultSource> parting;      // where two runs of one command first differ
  Judgement layers;                        // without the faults that the graph has cleared
  std::vector<EndResult> results;
  std::vector<DepthPoint> depth;  // in the order of execution
  std::optional<RoundingAccount> rounding;
  std::vector<PairedWeights> mapping;
  std::optional<SharedTokens> tokens;
  std::optional<LogProbabilityGap> log_probabilities;
  std::vector<TwinLoss> lost_twins;
  std::vector<FormedKernel> formed_kernels;
  std::vector<PlainRun> plain_runs;
  why::NearTies near_ties{};
  Compared modules, parameters, gradients, updates;
  double sensitivity = 0;
  bool has_empty_step = false;  // in which all that was compared is zero
  std::vector<gap::Any> gaps;
  std::vector<remark::Any> remarks;
};

struct StepOptions {
  // Which modules the user did not leave out.
  std::function<bool(const std::string&)> is_wanted = [](const std::string&) { return true; };
  JudgeOptions judge{};
  // The sigmas of the linear, norm and clipping layers: each side's results against its own
  // operands. Without twins, whole operands also show faults that are too small for their sums.
  Judgement layers{};
  std::vector<Missing> missing{};       // that is known before
  std::optional<double> sensitivity{};  // that a pass needs, if the user has said
};

// Changes the graphs, so that what belongs together has one name on both sides.
[[nodiscard]] StepJudgement judge_steps(StepGraph& reference, StepGraph& candidate,
                                        StepOptions options = {});

// What one run proves by itself: a missing wait, or replicas that differ. Nothing if it has
// neither.
[[nodiscard]] std::optional<StepJudgement> judge_alone(const StepGraph& graph,
                                                       const JudgeOptions& options);

[[nodiscard]] std::string shown_name(const Place& place);
inline constexpr std::array kSideNames{"unsharded", "sharded"};

// Whether every rank made the same calls as the reference's first, on the same data.
[[nodiscard]] bool ran_alike(const StepGraph& reference, const StepGraph& candidate);

}  // namespace shardiff
