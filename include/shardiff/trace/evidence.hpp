#pragma once

#include <set>
#include <variant>

#include "shardiff/capture/graph.hpp"
#include "shardiff/judge/diagnosis.hpp"

// What the judge of a step has seen, as data. report/ has the sentence for each of these.
namespace shardiff {

// Positions in every array that has an entry for each side.
inline constexpr std::size_t kReference = 0;
inline constexpr std::size_t kCandidate = 1;

enum class IndexKind : std::uint8_t {
  token,
  sequence,
  row,
  column,
  head,
  element,
  slice,
  rank,
  sample
};

struct Selection {
  IndexKind kind{};
  std::set<Index> indices{};
  Index extent = 0;
  bool is_private = false;  // they may be tokens' ids, so only their number may be told
};

// The part of the program that something belongs to.
struct Place {
  enum class Kind : std::uint8_t { module, loss, gradients, clip, optimizer, state, sampler };
  Kind kind = Kind::module;
  std::string module{};
  auto operator<=>(const Place&) const = default;
};
[[nodiscard]] inline Place in_module(std::string name) { return {.module = std::move(name)}; }

enum class ResultKind : std::uint8_t { parameter, buffer, gradient, update, output, loss, state };
template <>
inline Strings spellings<ResultKind>() {
  return {"parameter", "buffer", "gradient", "update", "output", "loss", "state"};
}

// The evidence for a cause. Where there are two numbers, the candidate's comes first.
namespace why {

struct OnlySomeStartRight {
  std::vector<Index> ranks;
};
struct UnequalStarts {};
struct DuplicateShard {};
struct RoundedStart {
  std::string dtype;
  bool is_buffer;
};
struct AliasedWeight {
  std::string name;
};
struct OtherStart {};
struct NoGradient {
  bool of_parameter;
};
struct NonFinite {};
struct Unreduced {
  std::string used_for{};  // a tensor. Without one, it is a gradient that stays as it is
  bool is_mean = false;
  std::vector<Index> ranks{};
  Strings axes{};
};
struct NeverSent {};
struct ReplicasDrifted {};
struct Race {
  bool writes;
  std::string collective;  // empty for a use on another stream
  std::optional<SourceFrame> started_at{};
};
struct SameData {
  bool is_noise;
};
struct OtherMasks {
  bool is_recomputed;
};
struct OtherInput {
  std::string name;  // empty for the tokens
};
struct OtherBits {
  std::string operator_name;
};
struct RoundedIntegers {
  std::string dtype;
};
struct LocalStatistics {
  enum class What : std::uint8_t { batch_norm, pairs, sum } what;
};
struct LostUpdate {
  std::array<std::string, 2> dtypes;  // that are stepped, its own side's first
  double share;
};
struct Reordered {
  enum class What : std::uint8_t { values, rows, columns, keys, summand } what;
  std::string name{};
};
struct Scaled {
  enum class What : std::uint8_t {
    whole,
    clipped,
    part,
    scores,
    real,
    summand,
    result,
    term,
    unclipped,
    kernel
  } what;
  double factor;
  std::string name{};  // of the summand, or of the operator that has the result
};
struct ZeroPart {};
struct UnevenRows {
  std::map<double, Index> rows;  // by their factor
};
struct TokenWeights {
  struct Share {
    std::optional<Index> rank;
    Index micro_batch = 0;  // from 1, or 0 if there is only one
    Index reference_micro_batch = 0;
    Index tokens = 0;
    double weight = 0;
  };
  std::vector<Share> shares;
  bool are_means = true;
};
struct OtherTargets {
  enum class What : std::uint8_t { counts_more, ignores, differ } what;
  Index tokens = 0;
};
struct OtherHead {
  bool of_values;
  Index query_head;
  std::array<Index, 2> heads;
};
struct OtherKeys {
  Index query;
  std::optional<Index> sequence;
  std::array<std::set<Index>, 2> keys;
  Index of_other_sequences;
  Index unknown;
};
struct OtherRotation {
  std::optional<Index> offset{};
  bool of_queries = false;
  bool has_other_pairs = false;
};
struct OtherPositions {
  std::set<Index> ranks;
  Index offset;
  bool has_other_offsets;
};
struct OtherSetting {
  std::string name;
  std::array<double, 2> numbers;
};
struct FittedEpsilon {
  std::array<double, 2> numbers;
};
struct LostRows {
  Index lost;
  Index rows;
  bool may_be_absent;
};
struct RepeatedBias {
  Index ranks;
  bool is_still_zero = false;
};
struct DroppedSummand {
  std::string name;
};
struct MisplacedSlices {
  enum class What : std::uint8_t { transposed, moved, backwards, shards } what;
  std::string parameter{};
  std::array<Selection, 2> slices{};  // that moved, or that one rank holds the wrong way round
  std::vector<Index> ranks{};
};
struct StaleGradient {};
struct WrongTerms {
  struct Origin {
    std::set<Index> ranks;  // empty for all of them
    std::set<Index> passes;
  };
  Origin odd;
  std::vector<std::pair<Origin, double>> weights;
  bool are_alike;
};
struct ClipsByOwnNorm {
  bool is_before_reduction = false;
  bool is_under_limit = false;
};
struct NormCountsCopies {
  bool is_under_limit = false;
};
struct OptimizerSettings {
  std::vector<OtherSetting> settings;
};
struct OptimizerState {
  enum class What : std::uint8_t { steps, missing, zero, extra } what;
  std::string name{};
  std::array<double, 2> steps{};
};
struct OtherUpdate {
  std::optional<double> factor;
  std::array<Strings, 2> optimizers;  // their classes, if those differ
};
struct Overflowed {};
struct LostPrecision {
  std::string tensor;
  std::array<double, 2> errors;  // its own side's first
  std::string dtype{};
};
struct Miscompiled {
  std::string region;
  std::array<double, 2> errors;  // against the twin: the plain run's, and eager code's
  std::string first_gradient{};  // that is wrong, if the fault shows before it
};
struct FusedOrder {
  std::string parameter;
  std::array<Strings, 2> parts;
  Index rank;
};
// Here the reference's come first. Each is there only if the sides differ in it.
struct OtherSampling {
  std::array<std::optional<double>, 2> temperatures{};
  std::array<std::optional<Index>, 2> kept{};  // none for all tokens
  double mass = 0;                             // of the smaller set, as a share of the larger
};
struct RoundedTable {
  std::string dtype;
  bool is_fitted;
};
struct NearTies {
  Index count;
  std::vector<std::optional<std::string>> modules;
};

// A Finding is what the formula of a linear or norm layer showed.
using Any =
    std::variant<OnlySomeStartRight, DuplicateShard, RoundedStart, AliasedWeight, OtherStart,
                 NoGradient, NonFinite, Unreduced, ReplicasDrifted, Reordered, Scaled, ZeroPart,
                 UnevenRows, TokenWeights, OtherTargets, OtherHead, OtherKeys, OtherRotation,
                 OtherPositions, OtherSetting, FittedEpsilon, LostRows, RepeatedBias,
                 DroppedSummand, MisplacedSlices, StaleGradient, WrongTerms, ClipsByOwnNorm,
                 NormCountsCopies, OptimizerSettings, OptimizerState, OtherUpdate, Overflowed,
                 LostPrecision, NearTies, Finding, UnequalStarts, NeverSent, Race, RoundedIntegers,
                 LocalStatistics, LostUpdate, SameData, OtherMasks, OtherInput, OtherBits,
                 Miscompiled, FusedOrder, OtherSampling, RoundedTable>;

}  // namespace why

// No cause can be made without saying what it rests on.
struct StepCause {
  StepCause(Cause its_cause, Basis its_basis, why::Any its_evidence)
      : cause(its_cause), basis(its_basis), evidence(std::move(its_evidence)) {}

  Cause cause;
  Basis basis;
  why::Any evidence;
  std::optional<why::OtherSetting> setting;  // that differs in the same module
};

// What stands out about a fault, and is no cause.
namespace seen {

struct NonFinite {};
struct RowsOnNoRank {};
struct ExtraRows {};
struct CommonFactor {};
struct RightGradients {};
struct SpreadByClip {
  double factor;
};
struct ClipFactors {
  double reference;
  std::vector<double> ranks;
};
struct WrongUpdates {
  Index wrong;
  Index total;
};
struct MayBeFused {
  std::string wide;
  std::string narrow;
};
struct WrongKernel {
  double row_error;
  double before;
  std::string dtype;
};
struct OffForm {
  std::string kernel;
};

using Any =
    std::variant<NonFinite, RowsOnNoRank, ExtraRows, why::UnevenRows, CommonFactor, SpreadByClip,
                 ClipFactors, WrongUpdates, MayBeFused, WrongKernel, RightGradients, OffForm>;

}  // namespace seen

// Evidence that a pass would need. Steps count from 1.
namespace gap {

struct OtherStepCount {
  std::array<Index, 2> counts;
};
struct NonFinite {
  ResultKind kind;
  Strings names;
};
struct OtherData {
  Index step;
  std::string input{};  // its name, or empty for the tokens
};
struct MoreData {
  Index step;
  double ratio;
};
struct RandomNumbers {
  std::optional<std::string> module;
};
struct ChangedChoice {
  std::string choice;
  std::string module;
};
struct FusedAttention {
  std::string tensor;
};
struct OneSidedUpdate {
  Index step;
  std::size_t side;
};
struct ZeroGradients {};
struct NothingCompared {};
struct OneSidedResults {};
struct UnmatchedOutputs {
  Strings names;
};
struct UnpairedParameters {
  std::size_t side;
  Strings names;
};
struct OtherSizes {
  Strings names;
};
struct Unread {
  std::size_t side;
  UnreadEnd::Why why;
  Strings names;
};
struct OutsideModel {
  Strings classes;
};
struct Unseeded {
  Strings names;
};
struct WeakTests {
  Strings names;
  double sensitivity;
  double wanted;
};
// They differ by more than their limit, and by no more than noise might make them.
struct WithinNoise {
  std::string tensor;
  double difference;
  bool is_ill_conditioned;
};
struct NoUpdate {
  Strings names;
};
struct BlockedGradients {
  Strings names;
  Strings zero_weights;
};
struct UnknownShardOrder {
  Strings names;
};
struct NeverReduced {
  Strings names;
  bool has_twins;
};
struct IdleOptimizer {
  Strings names;
};
struct SkippedStep {
  Index step;
};
struct RanEagerly {
  std::size_t side;
  bool lacks_plain_run = false;  // which could test it
  bool is_verified = false;
};
// From its twin, by more than rounding usually makes it.
struct PlainRunDiffers {
  enum class Why : std::uint8_t { absent, inputs, random_numbers, choices, kinks, rounding };
  std::string tensor;
  Why why;
  double difference = 0;
};
struct OffForm {
  std::string kernel;
  double difference;
  std::optional<SourceFrame> line;
};
struct WeakForms {
  Strings kernels;
  double sensitivity;
};
struct NotFollowed {
  std::optional<SourceFrame> call;  // of the model
  Index step;
};
struct GuessedLayouts {
  Strings names;
};
struct SkippedSteps {};
struct OtherNorm {};
struct OtherPrompts {
  Index sequences;
};
struct UntestedDecoding {
  std::size_t side;
};
struct ResultsInOtherOrder {};
struct PairedInOrder {
  std::string name;
};
struct PartialOutputs {
  Strings names;
};
// The runs part at a cause that the user allows, and cannot be compared from there on.
struct PartAtAllowed {
  StepCause cause;
};

using Any =
    std::variant<OtherStepCount, NonFinite, OtherData, MoreData, RandomNumbers, ChangedChoice,
                 FusedAttention, OneSidedUpdate, ZeroGradients, NothingCompared, OneSidedResults,
                 UnmatchedOutputs, UnpairedParameters, OtherSizes, Unread, OutsideModel,
                 PartAtAllowed, Missing, Unseeded, WeakTests, WithinNoise, NoUpdate,
                 BlockedGradients, UnknownShardOrder, NeverReduced, IdleOptimizer, SkippedStep,
                 RanEagerly, OtherNorm, PartialOutputs, NotFollowed, GuessedLayouts, SkippedSteps,
                 PlainRunDiffers, OffForm, WeakForms, OtherPrompts, UntestedDecoding,
                 ResultsInOtherOrder, PairedInOrder>;

}  // namespace gap

namespace remark {

struct ExcusedError {
  std::size_t side;
  why::LostPrecision error;
  std::string kernel;
  Place place;
};
struct OtherBuffers {
  Strings names;
};
struct OtherOutputs {
  Strings names;
};
struct RanEagerly {};
struct OwnChoices {
  std::string tensor;
  double difference;
};
struct HeldToForms {
  Strings kernels;
  double sensitivity;
};
struct BothRoundIntegers {};
struct SameMasks {};
struct OnlyOwnNorms {};
struct ReferenceLosesUpdates {
  std::string name;
  std::string dtype;
};
struct OtherSampling {
  StepCause cause;
};
struct OnlyPrompts {};
struct CachedPrefix {
  std::size_t side;
};
struct OnlyForward {
  std::size_t trainer;
};
struct OtherFormulas {
  Strings layers;
};

using Any =
    std::variant<ExcusedError, OtherBuffers, OtherOutputs, RanEagerly, SameMasks, BothRoundIntegers,
                 ReferenceLosesUpdates, OtherFormulas, OwnChoices, HeldToForms, OtherSampling,
                 OnlyPrompts, CachedPrefix, OnlyForward, OnlyOwnNorms>;

}  // namespace remark

}  // namespace shardiff
