#pragma once

#include <array>
#include <complex>
#include <map>
#include <set>
#include <span>

#include "shardiff/capture/kernels.hpp"
#include "shardiff/numeric/tensor.hpp"
#include "shardiff/numeric/text.hpp"

// One side of a comparison: the training steps that a capture holds, on all of its ranks, as one
// graph. docs/capture-format.md defines each sum. All are of the twins, if there are any.
namespace shardiff {

struct Totals {
  double magnitudes = 0;
  double squares = 0;
  double error_squares = 0;  // of the real values against their twins
  double error_dot = 0;
  double non_finite = 0;
  double overflowed = 0;  // real values that are not finite, whose twins are
  double bits = 0;

  // Of the two parts together, the second counted `weight` times.
  void add(const Totals& other, double weight = 1);
};

inline constexpr std::size_t kColumnClasses = 11;
struct RowSums {
  std::array<double, kColumnClasses> by_column{};
  double scattered = 0;
  Totals totals;
  // The same sums of the real values minus their twins: by column, and then the scattered one.
  std::array<float, kColumnClasses + 1> errors{};
};

// For each dimension of a tensor in turn, its sums over all other dimensions.
struct Margins {
  Shape shape;
  std::span<const double> sums;  // empty if they were not kept

  [[nodiscard]] std::span<const double> along(std::size_t dim) const;
};

using NamedNumbers = std::map<std::string, double>;

inline constexpr std::size_t kKeyClasses = 256;
inline constexpr std::size_t kPositionClasses = 251;
struct EndSums {
  std::array<double, kKeyClasses> by_key{};
  std::array<double, kPositionClasses> by_position{};
  Totals totals;
};

struct SourceFrame {
  std::string file;
  Index line = 0;
  std::string function;
  auto operator<=>(const SourceFrame&) const = default;
};

// Of one result of an operator. `wave` is a Fourier coefficient, which changes if elements move.
struct OperatorSums {
  Shape shape;
  bool is_float = true;
  double sum = 0;
  double squares = 0;
  std::complex<double> wave{};
};

// What `wave` is multiplied by if a tensor lies `offset` further on in one of its dimensions.
[[nodiscard]] std::complex<double> wave_turn(std::size_t dimensions_after, Index offset);

struct StepNode {
  // An exchange belongs to no rank. What each rank sent to a collective feeds it, and it feeds
  // that collective's node on each rank that receives.
  enum class Kind : std::uint8_t { result, collective, value, event, exchange };
  enum class Phase : std::uint8_t { forward, backward, after_backward, update };
  Index rank = 0;
  Kind kind{};
  Index name = 0;   // in StepGraph::operators
  Index stack = 0;  // in StepGraph::stacks
  Index call = -1;
  Phase phase{};
  Index step = 0;
  std::vector<Index> inputs{};
  std::optional<OperatorSums> sums{};
  Index record = -1;  // its number among the values, the events or the collectives
  // In a pass that only scores: its dtype's unit, and the norm of its real values less their twins.
  double unit = 0;
  double error = 0;

  [[nodiscard]] bool is_operator() const { return kind <= Kind::collective; }
  [[nodiscard]] bool makes_gradient() const {
    return phase == Phase::backward || phase == Phase::after_backward;
  }
};

struct StepCollective {
  Index node = 0;
  std::string key;           // equal on the ranks that take part
  std::vector<Index> ranks;  // global: the group, or the two ends of a message
  bool sends = true;
  bool receives = true;
  std::optional<Index> waited{};  // the first node after the program's wait
  bool takes_extreme = false;     // the largest or the smallest
  bool adds = false;
  bool is_broadcast = false;
};

// Where the framework says that a rank's part of a tensor lies.
struct RecordedPlacement {
  Shape whole;
  Shape offset;
};

struct ModuleCall {
  Index rank = 0;
  std::string module;  // empty for the whole model
  Index parent = -1;
  Index head_dim = 0;
  bool recomputed = false;
  std::optional<Tensor> tokens{};  // of an outermost call
  std::optional<Tensor> mask{};
  std::optional<Tensor> indices{};  // the integers that a module without children was given
  NamedNumbers settings{};
  std::string class_name{};
  Index stack = 0;
  std::optional<Tensor> positions{};  // of its tokens
  Index first_value = -1;
};

// One use of an attention kernel. The tensors are [sequences, heads, tokens, features].
struct AttentionCall {
  Index call = 0;
  Index step = 0;
  Index after = 0;  // the first value that was recorded after it
  Index first_sequence = 0;
  double scale = 0;  // 0 if it is not known
  Tensor queries;
  Tensor keys;
  Tensor values;
  Tensor visible_runs;

  // The keys that one query sees, in order.
  [[nodiscard]] std::vector<Index> visible_to(Index sequence, Index head, Index query) const;
};

struct StepEvent {
  enum class Kind : std::uint8_t {
    lost,
    imported,
    exported,
    constant,
    random,
    choice,
    near_tie,
    kink,
    flipped,
    fused_attention,
    cast,
    earlier,
    early_read,
    early_write,
    rounded_integer,
    overflow_check,
    compiled,
    singular,
    table
  };
  static constexpr std::size_t kKinds = 19;
  Index rank = 0;
  Kind kind{};
  std::string what;
  std::optional<std::string> module;
  Index step = 0;
  bool backward = false;
  std::string dtype;
  Index count = 0;
  double value = 0;  // of a constant, or the sum of an earlier tensor
  Index node = 0;
  double squares = 0;            // of an earlier tensor
  std::optional<Index> after{};  // of an early use: the node that was not waited for
  std::optional<Index> stack{};  // of the kernel that lost a twin, if that is known
  std::string reason{};          // why it did
  double rounding = 0;           // of a table: how far its twin may be from what it stands for
};

// The nearest recorded values that a tensor came from, and what happened on the way.
struct Ancestry {
  std::vector<Index> values{};
  // Of each kind, one more than the number of the latest event, or 0. The cast is the one to the
  // fewest bits, and may be on a rank that sent the tensor.
  std::array<Index, StepEvent::kKinds> events{};
  bool has_collective = false;
};

// One of the tokens that stand for a row of logits.
struct SampledToken {
  float id;
  float weight;  // its probability, or more if it stands for others too
  float logit;
  float error;  // of its real log-probability
};

// What a softmax outside the model made of one row of logits.
struct Distribution {
  Index row = 0;
  Index node = 0;
  bool is_log = false;
  double factor = 0;  // on the logits, or 0 if that is not all that was done to the largest
  Index kept = 0;     // tokens that can be drawn
  double top = 0;     // the log-probability of the likeliest
  double moment = 0;  // the mean of the cosine of the token's id

  [[nodiscard]] double distance(const Distribution& other) const {
    return std::max(std::abs(top - other.top), std::abs(moment - other.moment));
  }
};

// A row in which a router's real values chose other experts than their twins.
struct FlippedChoice {
  Index call = 0;
  Index row = 0;
  std::vector<Index> real;
  std::vector<Index> twin;
};

// A module's input or output in one call, or its gradient.
struct StepValue {
  enum class Role : std::uint8_t { input, output, grad_output, grad_input };
  Index rank = 0;
  Index call = 0;
  Role role{};
  std::string slot;
  Index step = 0;
  Shape shape;
  std::string dtype;
  Index node = 0;
  std::span<const RowSums> rows;
  std::span<const double> columns;
  Ancestry from{};
  bool is_declared_partial = false;        // a DTensor that is still to be summed
  Shape declared_shape{};                  // of the whole, for a DTensor
  std::span<const SampledToken> logits{};  // equally many for each of its first rows
  Index logits_per_row = 1;
  std::vector<Distribution> distributions{};  // by their rows

  // If the sides were aligned by token: for each row, the same number as on the other side.
  static constexpr Index kOwnContext = -1;   // which the other side lacks
  static constexpr Index kSomeContext = -2;  // which it has, and which is not known
  std::vector<Index> contexts{};

  [[nodiscard]] bool is_shared(Index row) const {
    return contexts.empty() || contexts[row] != kOwnContext;
  }
  [[nodiscard]] Index sampled_rows() const { return std::ssize(logits) / logits_per_row; }
  [[nodiscard]] std::span<const SampledToken> logits_of(Index row) const {
    return logits.subspan(row * logits_per_row, logits_per_row);
  }
  [[nodiscard]] bool is_backward() const { return role >= Role::grad_output; }
  [[nodiscard]] Index width() const { return std::ssize(columns); }
  [[nodiscard]] bool is_scalar() const { return width() == 1 && rows.size() == 1; }
  [[nodiscard]] Totals totals() const;
};

// Of a weight as a stack of matrices: a hash of each row, and of each column. Zeros give 0.
struct LineHashes {
  Index matrices = 0;
  std::array<std::vector<std::uint64_t>, 2> along{};
};

// One rank's piece of a parameter or buffer, of its gradient, or of its value after a step.
// State is its own start.
struct ShardSummary {
  enum class Kind : std::uint8_t { parameter, buffer, gradient, update, state };
  // Of state. docs/capture-format.md defines them.
  enum class Role : std::uint8_t { buffer, average, carried, input };
  Index rank = 0;
  Kind kind{};
  Index start = 0;  // the piece that holds its first values
  Index step = 0;
  Index first = 0;  // where it begins in that piece
  Index count = 0;
  Shape shape;
  std::string dtype;
  EndSums sums;
  std::vector<double> whole;  // of a small one
  Margins stored_margins;     // a run of a flat buffer has them in its parameter's shape
  std::vector<Index> inputs;  // the nodes that last wrote it

  // Of a start.
  Strings names;
  std::string holds;  // the narrowest dtype that has its values
  std::optional<RecordedPlacement> placement;
  Index writes = 0;                 // how often PyTorch has counted it being written
  std::vector<Index> broadcast_in;  // of a vector of zeros: the nodes that add it to a tensor
  Role role{};
  double input_squares = 0;  // of the input whose gradient this is

  // Of a gradient.
  bool seen_by_optimizer = false;
  bool absent = false;           // .grad is None
  std::vector<Index> partial;    // the global ranks over which it is still to be summed
  double factor = 1;             // that it is still to be multiplied by
  double clip = 1;               // that clipping has multiplied it by
  std::vector<Index> arrived;    // the nodes that autograd gave to the parameter
  std::vector<Index> unclipped;  // its inputs before clipping
  Ancestry from;
  std::string stepped_in;  // the dtype of the tensor that the optimizer changes, if that is known
  bool clipped_in_python = false;

  // Of a parameter's start. The last two are set if the sides were paired by content.
  LineHashes lines;
  Strings parts;                   // the reference's parameters that it has, in its order
  bool agrees_by_content = false;  // although its sums differ, as those of overlapping pieces do

  [[nodiscard]] bool is_start() const { return kind <= Kind::buffer; }
  [[nodiscard]] Margins margins() const {
    if (!stored_margins.sums.empty()) return stored_margins;
    return {shape, shape.size() == 1 ? whole : std::span<const double>{}};
  }
};

// What one backward pass on one rank added to a parameter's gradient.
struct GradientTerm {
  Index rank = 0;
  std::string name;
  Index step = 0;
  Margins margins;
};

struct UnreadEnd {
  enum class Why : std::uint8_t { flat, scattered, freed, shape, update };
  Index rank = 0;
  std::string name;
  Index step = 0;
  Why why{};
};

struct OptimizerStep {
  struct Group {
    NamedNumbers settings;
    std::set<std::string> parameters;  // none, if the optimizer has other tensors in their place
  };
  Index step = 0;
  double rate = 0;
  double gain = 0;  // the most by which it multiplies an error in a gradient
  Index rank = 0;
  std::string optimizer{};  // its class
  std::vector<Group> groups{};
  // Before the step, by parameter: the count of steps, and each tensor's sum of magnitudes.
  std::map<std::string, NamedNumbers> states{};
};

// A number that backward() was called on.
struct StepLoss {
  Index step = 0;
  double real = 0;
  double twin = 0;
  std::string dtype;
  Index rank = 0;
  std::vector<Index> inputs{};
  bool is_complete = false;  // these numbers are all that the step's gradients come from
};

// One that was left out. The two numbers are fingerprints, and 0 where no mask was drawn.
struct Dropout {
  Index rank = 0;
  Index call = -1;
  Index stack = 0;
  Index step = 0;
  bool is_recomputed = false;
  double rate = 0;
  double input = 0;
  double mask = 0;
};

// What record or verify did to a run. docs/capture.schema.json defines each.
struct LaunchFacts {
  std::vector<std::pair<std::string, std::string>> adjusted;
  Index skipped = 0;
  bool is_verified = false;
  bool is_repeated = false;
  bool is_loaded_only_here = false;
  Strings guessed_layouts;
  Strings unfollowed_weights;
  std::vector<SourceFrame> same_noise;
  bool has_same_masks = false;
};

using NodeLists = std::vector<std::vector<Index>>;

struct StepGraph {
  bool has_twins = true;
  std::vector<Index> global_ranks;
  // By rank, and then in the order of execution. The exchanges come last.
  std::vector<StepNode> nodes;
  Strings operators{""};
  std::vector<SourceFrame> frames;
  std::vector<std::vector<Index>> stacks{{}};  // of frames, the innermost first
  std::vector<StepCollective> collectives;
  std::vector<ModuleCall> calls;
  std::vector<StepValue> values;  // by rank, and then in the order in which they were computed
  std::vector<StepEvent> events;
  std::vector<ShardSummary> ends;
  std::vector<UnreadEnd> unread;
  std::vector<OptimizerStep> optimizer_steps;
  std::vector<AttentionCall> attentions;
  std::vector<GradientTerm> terms;
  std::vector<StepLoss> losses;
  std::vector<Dropout> dropouts;
  std::vector<CapturedGemm> gemms;  // of the first step
  std::vector<FormCheck> form_checks;
  std::vector<CompiledRegion> regions;
  std::vector<TensorProbe> probes;
  std::vector<FlippedChoice> flips;
  Index plain_ranks = 0;          // that have a plain run
  LaunchFacts launch;             // of rank 0
  std::set<Index> vocabulary;     // sizes that are known to be one, where the calls do not show it
  std::set<std::string> outside;  // classes of modules that ran beside a model that was guessed
  std::set<std::string> idle;     // parameters whose optimizer never stepped, while another did
  std::string seed;               // of rank 0's generator
  bool is_whole_model = false;    // no pattern left modules out
  bool has_states = false;        // whether buffers were looked at again after each step
  bool is_open_ended = false;     // it went on until its evidence was complete
  bool has_errors = true;         // whether RowSums::errors were kept, or are truly zero
  // These are set as it is aligned with the other side.
  double weight_rounding = 0;  // of gains that it stores with 1 added
  bool has_contexts = false;
  std::vector<Index> last_tokens;  // of each context
  bool has_cached_prefix = false;  // from before the capture
  bool is_other_implementation = false;
  std::set<std::vector<Index>> groups;                       // of global ranks that communicated
  std::map<std::vector<Index>, std::set<std::string>> axes;  // the names of groups of global ranks
  std::vector<std::shared_ptr<const void>> memory;

  [[nodiscard]] Index rank_count() const { return std::ssize(global_ranks); }
  [[nodiscard]] Index step_count() const;
  [[nodiscard]] const std::string& module_of(const StepValue& value) const {
    return calls[value.call].module;
  }
  // False without twins, and before format 3.
  [[nodiscard]] bool has_operators() const { return has_twins && !frames.empty(); }
  // For each node, those that it feeds.
  [[nodiscard]] NodeLists users() const;
  // Empty for a node outside every module, and for the whole model.
  [[nodiscard]] std::string module_of(const StepNode& node) const {
    return node.call < 0 ? "" : calls[node.call].module;
  }
  [[nodiscard]] std::vector<SourceFrame> frames_of(Index stack) const;
  [[nodiscard]] bool has_event(StepEvent::Kind kind, Index step) const;
  // Null if there is none.
  [[nodiscard]] const StepEvent* event_in(const Ancestry& from, StepEvent::Kind kind) const;
  // For a tensor that is computed from another. It leaves the values as they are.
  void add_events(const Ancestry& from, Ancestry& to) const;
};

// Call once all ranks are there: joins their collectives, and works out each Ancestry.
void link_graph(StepGraph& graph);
// Again, after values were left out or given to other calls.
void find_ancestries(StepGraph& graph);

// The largest relative error of one rounding to a dtype, by PyTorch's name. 0 for integers.
[[nodiscard]] double unit_of(const std::string& dtype);

// The whole model's own name is empty, and any other module is inside it.
[[nodiscard]] std::string owner_of(const std::string& name);
[[nodiscard]] bool is_inside(const std::string& module, const std::string& outer);

// As users read and type them. Two modules may have the same one, so nothing is looked up by it.
[[nodiscard]] std::string shown_name(const std::string& module);
[[nodiscard]] std::string tensor_name(const StepGraph& graph, const StepValue& value);

}  // namespace shardiff
