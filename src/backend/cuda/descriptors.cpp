// Translates between this program's terms and cuBLASLt's. Attribute sizes must match exactly.
#include <algorithm>

#include "logger.hpp"
#include "matmul.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

struct EnumName {
  std::string_view kind;
  std::string_view name;
  std::uint32_t value;
};

// The tile, stages, inner and cluster shapes, which the build takes from cublasLt.h.
const std::vector<EnumName>& enum_names() {
  static const std::vector<EnumName> names{
#include "cublaslt_names.inc"
  };
  return names;
}

std::string shape_name(std::string_view kind, std::uint32_t value) {
  if (value == 0) return "";
  const auto found = std::ranges::find_if(
      enum_names(), [&](const EnumName& e) { return e.kind == kind && e.value == value; });
  return found != enum_names().end() ? std::string(found->name) : std::to_string(value);
}

std::uint32_t shape_value(std::string_view kind, const std::string& name) {
  if (const auto number = name.empty() ? 0 : to_integer(name))
    return static_cast<std::uint32_t>(*number);
  const auto found = std::ranges::find_if(
      enum_names(), [&](const EnumName& e) { return e.kind == kind && e.name == name; });
  if (found == enum_names().end())
    throw InputError("--algo: cuBLASLt has no {} {}", lower_case(kind), name);
  return found->value;
}

// In the order of SplitScheme.
constexpr std::array<std::uint32_t, 3> kSchemeValues{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
                                                     CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE,
                                                     CUBLASLT_REDUCTION_SCHEME_INPLACE};

// No header names this attribute, and older libraries lack it. The log calls it schedulingMode.
constexpr auto kSchedulingMode = static_cast<cublasLtMatmulAlgoConfigAttributes_t>(10);

template <class Fields, class Visit>
void each_settable_field(Fields& fields, Visit visit) {
  visit(CUBLASLT_ALGO_CONFIG_TILE_ID, fields.tile);
  visit(CUBLASLT_ALGO_CONFIG_STAGES_ID, fields.stages);
  visit(CUBLASLT_ALGO_CONFIG_SPLITK_NUM, fields.split_k);
  visit(CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME, fields.scheme);
  visit(CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING, fields.swizzle);
  visit(CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION, fields.custom);
  visit(CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID, fields.inner);
  visit(CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, fields.cluster);
}

cudaDataType_t cuda_type(DType dtype) {
  switch (dtype) {
    case DType::fp16:
      return CUDA_R_16F;
    case DType::bf16:
      return CUDA_R_16BF;
    case DType::e4m3:
      return CUDA_R_8F_E4M3;
    case DType::e5m2:
      return CUDA_R_8F_E5M2;
    default:
      return CUDA_R_32F;
  }
}

std::shared_ptr<cublasLtMatrixLayoutOpaque_t> make_layout(const CublasLt& lt, cudaDataType_t type,
                                                          Index rows, Index cols) {
  cublasLtMatrixLayout_t layout = nullptr;
  lt.check(lt.cublasLtMatrixLayoutCreate(&layout, type, static_cast<std::uint64_t>(rows),
                                         static_cast<std::uint64_t>(cols), rows),
           "describe a matrix");
  return {layout, lt.cublasLtMatrixLayoutDestroy};
}

}  // namespace

MatmulShape::MatmulShape(const Gemm& gemm)
    : a_op(gemm.b_k_dim() == 1 ? CUBLAS_OP_T : CUBLAS_OP_N),
      b_op(gemm.a_k_dim() == 0 ? CUBLAS_OP_T : CUBLAS_OP_N),
      m(gemm.n()),
      n(gemm.m()),
      k(gemm.k()),
      lda(gemm.b.cols()),
      ldb(gemm.a.cols()),
      in(cuda_type(gemm.a.dtype())),
      out(cuda_type(gemm.out)),

      compute(gemm.input_type() == DType::tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F),
      sm_count(static_cast<std::int32_t>(gemm.options.sm_count)) {
  const Schedule& schedule = gemm.options.schedule;
  if (schedule != Schedule{.accumulate = schedule.accumulate})
    throw Unsupported(
        "--split-k and its options are for the cpu and sim backends. On a GPU, pin an --algo");
  if (gemm.a.dtype() != gemm.b.dtype())
    throw Unsupported("cuBLAS cannot multiply {} by {}", name_of(gemm.a.dtype()),
                      name_of(gemm.b.dtype()));
  if (schedule.accumulate == DType::fp32) return;
  if (schedule.accumulate != DType::fp16 || in != CUDA_R_16F || out != CUDA_R_16F)
    throw Unsupported("cuBLAS has a 16-bit accumulator only for fp16 operands and results");
  compute = CUBLAS_COMPUTE_16F;
  scale = CUDA_R_16F;
}

MatmulDescriptors::MatmulDescriptors(const CublasLt& lt, const MatmulShape& shape, const void* bias)
    : a(make_layout(lt, shape.in, shape.lda, shape.a_op == CUBLAS_OP_T ? shape.m : shape.k)),
      b(make_layout(lt, shape.in, shape.ldb, shape.b_op == CUBLAS_OP_T ? shape.k : shape.n)),
      d(make_layout(lt, shape.out, shape.m, shape.n)) {
  cublasLtMatmulDesc_t made = nullptr;
  lt.check(lt.cublasLtMatmulDescCreate(&made, shape.compute, shape.scale), "describe a GEMM");
  operation = {made, lt.cublasLtMatmulDescDestroy};
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    lt.check(lt.cublasLtMatmulDescSetAttribute(made, attribute, static_cast<const void*>(&value),
                                               sizeof(value)),
             "describe a GEMM");
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, static_cast<std::int32_t>(shape.a_op));
  set(CUBLASLT_MATMUL_DESC_TRANSB, static_cast<std::int32_t>(shape.b_op));
  if (shape.sm_count > 0) set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, shape.sm_count);
  if (bias == nullptr) return;
  set(CUBLASLT_MATMUL_DESC_EPILOGUE, std::uint32_t{CUBLASLT_EPILOGUE_BIAS});
  set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
}

// Alignments keep their default of 256 bytes, which is what PyTorch states for whole tensors.
std::shared_ptr<cublasLtMatmulPreferenceOpaque_t> make_preference(const CublasLt& lt,
                                                                  std::uint64_t workspace,
                                                                  std::uint32_t scheme_mask) {
  cublasLtMatmulPreference_t made = nullptr;
  lt.check(lt.cublasLtMatmulPreferenceCreate(&made), "make a preference");
  std::shared_ptr<cublasLtMatmulPreferenceOpaque_t> preference(made,
                                                               lt.cublasLtMatmulPreferenceDestroy);
  lt.check(lt.cublasLtMatmulPreferenceSetAttribute(made, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                                   &workspace, sizeof(workspace)),
           "set a workspace size");
  lt.check(lt.cublasLtMatmulPreferenceSetAttribute(made, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                                   &scheme_mask, sizeof(scheme_mask)),
           "limit reduction schemes");
  return preference;
}

AlgoFields read_fields(const CublasLt& lt, const cublasLtMatmulAlgo_t& algo) {
  AlgoFields fields;
  const auto get = [&](cublasLtMatmulAlgoConfigAttributes_t attribute, auto& value) {
    std::size_t written = 0;
    lt.check(
        lt.cublasLtMatmulAlgoConfigGetAttribute(&algo, attribute, &value, sizeof(value), &written),
        "read an algorithm");
  };
  get(CUBLASLT_ALGO_CONFIG_ID, fields.id);
  each_settable_field(fields, get);
  if (fields.split_k == 0) fields.split_k = 1;
  std::size_t written = 0;
  if (lt.cublasLtMatmulAlgoConfigGetAttribute(&algo, kSchedulingMode, &fields.scheduling,
                                              sizeof(fields.scheduling),
                                              &written) != CUBLAS_STATUS_SUCCESS)
    forget_logged_error();
  return fields;
}

bool write_fields(const CublasLt& lt, const AlgoFields& fields, cublasLtMatmulAlgo_t& algo) {
  bool accepted = true;
  const auto set = [&](cublasLtMatmulAlgoConfigAttributes_t attribute, auto value) {
    accepted = accepted && lt.cublasLtMatmulAlgoConfigSetAttribute(
                               &algo, attribute, &value, sizeof(value)) == CUBLAS_STATUS_SUCCESS;
  };
  each_settable_field(fields, set);
  if (fields.scheduling != 0) set(kSchedulingMode, fields.scheduling);
  return accepted;
}

AlgoConfig config_of(const AlgoFields& fields) {
  AlgoConfig config{.id = fields.id,
                    .tile = shape_name("TILE", fields.tile),
                    .stages = shape_name("STAGES", fields.stages),
                    .split_k = fields.split_k,
                    .swizzle = fields.swizzle,
                    .custom = fields.custom,
                    .inner = shape_name("INNER_SHAPE", fields.inner),
                    .cluster = shape_name("CLUSTER_SHAPE", fields.cluster),
                    .scheduling = fields.scheduling};
  if (const auto* scheme = std::ranges::find(kSchemeValues, fields.scheme);
      scheme != kSchemeValues.end())
    config.scheme = static_cast<SplitScheme>(scheme - kSchemeValues.begin());
  return config;
}

AlgoFields fields_of(const AlgoConfig& config) {
  return {static_cast<std::int32_t>(config.id.value_or(0)),
          shape_value("TILE", config.tile),
          shape_value("STAGES", config.stages),
          static_cast<std::int32_t>(config.split_k),
          config.scheme ? kSchemeValues[static_cast<std::size_t>(*config.scheme)] : 0,
          static_cast<std::uint32_t>(config.swizzle),
          static_cast<std::uint32_t>(config.custom),
          static_cast<std::uint16_t>(shape_value("INNER_SHAPE", config.inner)),
          static_cast<std::uint16_t>(shape_value("CLUSTER_SHAPE", config.cluster)),
          static_cast<std::uint16_t>(config.scheduling)};
}

}  // namespace shardiff
