// Lists cuBLASLt's algorithms for one GEMM.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <set>

#include "matmul.hpp"
#include "shardiff/backend/cuda/cuda_backend.hpp"

namespace shardiff {
namespace {

using Ids = std::vector<std::uint32_t>;

struct Capabilities {
  Ids tiles;
  Ids stages;
  bool splits;
  std::uint32_t schemes;
  std::uint32_t swizzles;
  std::uint32_t most_custom;
};

// A capability that a library version lacks counts as absent.
Capabilities capabilities_of(const CublasLt& lt, const cublasLtMatmulAlgo_t& algo) {
  std::size_t size = 0;
  const auto word = [&](cublasLtMatmulAlgoCapAttributes_t which) {
    std::uint32_t value = 0;
    return lt.cublasLtMatmulAlgoCapGetAttribute(&algo, which, &value, sizeof(value), &size) ==
                   CUBLAS_STATUS_SUCCESS
               ? value
               : 0;
  };
  const auto list = [&](cublasLtMatmulAlgoCapAttributes_t which) {
    if (lt.cublasLtMatmulAlgoCapGetAttribute(&algo, which, nullptr, 0, &size) !=
            CUBLAS_STATUS_SUCCESS ||
        size == 0)
      return Ids{0};
    Ids ids(size / sizeof(std::uint32_t));
    lt.check(lt.cublasLtMatmulAlgoCapGetAttribute(&algo, which, ids.data(), size, &size),
             "list an algorithm's shapes");
    return ids;
  };
  return {list(CUBLASLT_ALGO_CAP_TILE_IDS),
          list(CUBLASLT_ALGO_CAP_STAGES_IDS),
          word(CUBLASLT_ALGO_CAP_SPLITK_SUPPORT) != 0,
          word(CUBLASLT_ALGO_CAP_REDUCTION_SCHEME_MASK),
          word(CUBLASLT_ALGO_CAP_CTA_SWIZZLING_SUPPORT),
          word(CUBLASLT_ALGO_CAP_CUSTOM_OPTION_MAX)};
}

std::vector<int> algorithm_ids(const Matmul& matmul) {
  const MatmulShape& s = matmul.shape;
  const CublasLt& lt = matmul.context.lt;
  std::vector<int> ids(1024);
  int count = 0;
  lt.check(
      lt.cublasLtMatmulAlgoGetIds(matmul.context.lt_handle, s.compute, s.scale, s.in, s.in, s.out,
                                  s.out, static_cast<int>(ids.size()), ids.data(), &count),
      "list its algorithms");
  ids.resize(count);
  return ids;
}

// The bits depend on the id, stages, split count, scheme and, for ids 11 to 16, the custom option.
// By default one working tile, cluster, swizzle and custom option stands for all the others.
class AlgorithmSearch {
 public:
  AlgorithmSearch(const Matmul& matmul, bool exhaustive)
      : matmul_(matmul), lt_(matmul.context.lt), exhaustive_(exhaustive) {}

  Candidates found;

  std::string add(const cublasLtMatmulAlgo_t& algo) {
    Algorithm algorithm =
        described_algorithm(config_of(read_fields(lt_, algo)), matmul_.problem.out);
    algorithm.opaque = std::bit_cast<decltype(algorithm.opaque)>(algo);
    if (names_.insert(algorithm.name).second) found.algorithms.push_back(algorithm);
    return algorithm.name;
  }

  void ask_heuristic() {
    const CublasContext& context = matmul_.context;
    for (const Index workspace :
         {context.torch_lt_workspace, context.classic_workspace.size(), Index{0}}) {
      for (const std::uint32_t mask :
           {CUBLASLT_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
            CUBLASLT_REDUCTION_SCHEME_NONE}) {
        for (const auto& algo :
             matmul_.heuristic(std::min(workspace, context.search_workspace.size()), mask,
                               exhaustive_ ? 64 : 8)) {
          const std::string name = add(algo);
          if (found.heuristic_choice.empty()) found.heuristic_choice = name;
          suggested_.push_back(read_fields(lt_, algo));
        }
      }
    }
  }

  void walk_ids() {
    auto ids = algorithm_ids(matmul_);
    // If time runs out, the families that the heuristic uses have been tried.
    std::ranges::stable_partition(
        ids, [&](int id) { return std::ranges::count(suggested_, id, &AlgoFields::id) > 0; });
    Index unfinished = 0;
    for (const int id : ids) {
      const auto base = matmul_.initialised(id);
      if (!base) continue;
      checks_left_ = exhaustive_ ? kExhaustiveChecks : kUsualChecks;
      walk(id, *base, capabilities_of(lt_, *base));
      unfinished += checks_left_ <= 0 ? 1 : 0;
    }
    if (!exhaustive_)
      found.cut_off.emplace_back(
          "all but one tile, cluster, swizzle and custom option for each id, stages, split count "
          "and scheme; split counts other than 2, 3, 4, 8 and 16");
    if (unfinished > 0)
      found.cut_off.push_back(fmt::format("the rest of {} of {} ids, after {} checks each",
                                          unfinished, ids.size(),
                                          exhaustive_ ? kExhaustiveChecks : kUsualChecks));
  }

 private:
  static constexpr Index kUsualChecks = 2000;
  static constexpr Index kExhaustiveChecks = 5'000'000;

  bool try_fields(cublasLtMatmulAlgo_t algo, const AlgoFields& fields) {
    if (checks_left_-- <= 0 || !write_fields(lt_, fields, algo) || !matmul_.supports(algo))
      return false;
    add(algo);
    return true;
  }

  // Tiles, clusters, swizzles and custom options that work without split-K.
  std::vector<AlgoFields> working_shapes(AlgoFields fields, const cublasLtMatmulAlgo_t& base,
                                         const Capabilities& can) {
    const bool custom_matters = fields.id >= 11 && fields.id <= 16;
    std::vector<AlgoFields> shapes;
    for (AlgoFields hint : suggested_) {
      hint.split_k = 1;
      hint.scheme = 0;
      if (!exhaustive_ && !custom_matters && hint.id == fields.id && hint.stages == fields.stages &&
          try_fields(base, hint))
        return {hint};
    }
    // No capability lists the clusters. 0 is automatic, there is no 1, and only Hopper on has any.
    const int clusters = matmul_.context.device.major() < 9 ? 1 : CUBLASLT_CLUSTER_SHAPE_END;
    const auto tiles = std::ssize(can.tiles);
    const Index combinations =
        tiles * (exhaustive_ ? clusters * (can.swizzles + 1) : std::min(clusters, 4));
    for (fields.custom = 0; fields.custom <= can.most_custom && checks_left_ > 0; ++fields.custom) {
      for (Index i = 0; i < combinations && checks_left_ > 0; ++i) {
        fields.tile = can.tiles[i % tiles];
        fields.cluster = static_cast<std::uint16_t>(i / tiles % clusters);
        fields.swizzle = static_cast<std::uint32_t>(i / tiles / clusters);
        if (fields.cluster == 1 || !try_fields(base, fields)) continue;
        shapes.push_back(fields);
        if (!exhaustive_) break;
      }
      if (!exhaustive_ && !custom_matters && !shapes.empty()) break;
    }
    return shapes;
  }

  void walk(int id, const cublasLtMatmulAlgo_t& base, const Capabilities& can) {
    const auto splits =
        exhaustive_ ? std::vector{2, 3, 4, 5, 6, 8, 12, 16, 32} : std::vector{2, 3, 4, 8, 16};
    for (const std::uint32_t stages : can.stages) {
      for (AlgoFields fields : working_shapes({.id = id, .stages = stages}, base, can)) {
        for (fields.scheme = 1;
             can.splits && fields.scheme <= CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE;
             fields.scheme *= 2) {
          for (const int count : (can.schemes & fields.scheme) != 0 ? splits : std::vector<int>{}) {
            fields.split_k = count;
            try_fields(base, fields);
          }
        }
      }
    }
  }

  const Matmul& matmul_;
  const CublasLt& lt_;
  bool exhaustive_;
  Index checks_left_ = 0;
  std::set<std::string> names_;
  std::vector<AlgoFields> suggested_;
};

}  // namespace

Candidates search_algorithms(const Matmul& matmul, bool exhaustive) {
  AlgorithmSearch search(matmul, exhaustive);
  if (const auto choice = matmul.torch_choice()) search.found.default_choice = search.add(*choice);
  if (!is_fp8(matmul.problem.a.dtype())) {
    search.found.algorithms.push_back(described_algorithm({.classic = true}, matmul.problem.out));
    if (search.found.default_choice.empty())
      search.found.default_choice = search.found.algorithms.back().name;
  }
  search.ask_heuristic();
  search.walk_ids();
  return search.found;
}

Strings algorithm_capabilities(const BackendSettings& settings, DType dtype) {
  const Tensor square = filled(dtype, {64, 64}, 0);
  const Matmul matmul(CublasContext::open(settings.device, settings.libraries),
                      {Pass::forward, square, square, dtype});
  Strings lines;
  for (const int id : algorithm_ids(matmul)) {
    const auto algo = matmul.initialised(id);
    if (!algo) continue;
    const Capabilities can = capabilities_of(matmul.context.lt, *algo);
    lines.push_back(
        fmt::format("id={} tiles={} stages={} split-k={} scheme-mask={} swizzle={} custom-max={}",
                    id, can.tiles.size(), can.stages.size(), can.splits, can.schemes, can.swizzles,
                    can.most_custom));
  }
  return lines;
}

}  // namespace shardiff
