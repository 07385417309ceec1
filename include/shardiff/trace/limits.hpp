#pragma once

#include "shardiff/judge/reference.hpp"
#include "shardiff/judge/thresholds.hpp"

// Every limit by which a training step is judged, with its reason.
namespace shardiff {

// The twins of correct programs agree to about 1e-14, after 30 layers too.
inline constexpr double kTwinLimit = 1e-10;

// Training magnifies even that, so twins may be this many times as far apart as those before them.
// Beyond kLargestTwinNoise, a difference did not come from fp64's rounding.
inline constexpr double kTwinGrowth = 1e3;
inline constexpr double kLargestTwinNoise = 1e-7;

// Where rounding has entered: how many times the noise before it a row may differ by, and a whole
// gradient, which averages over its rows. No noise excuses more than kLargestStepLimit.
inline constexpr double kRowGrowth = 8;
inline constexpr double kEndGrowth = 4;
inline constexpr double kLargestStepLimit = 0.3;

// A pass must have tested each end result to this share of its size, and an update to this share of
// the update.
inline constexpr double kWantedSensitivity = 1e-3;

// Noise does not cancel a fault in hundreds of sums at once. So a fault is at most this many times
// the difference that was measured.
inline constexpr double kFaultPerDifference = 2;

// After a lost twin, correct runs have been seen a few times as far apart as the step's largest
// limit.
inline constexpr double kUnforeseenNoise = 8;

// Without twins nothing measures a step's conditioning. In fp32, a Cholesky or QR factorization in
// the loss has put correct runs 1e-5 apart.
inline constexpr double kUnseenConditioning = 1e-4;

// A change of this share of one rounding flips the last bit of about one element in sixteen.
inline constexpr double kSeenInBits = 0.125;

// A step is ill-conditioned where its real values are this many roundings from their twins. The
// twins' own error is then taken to be this many times what that predicts.
inline constexpr double kIllConditioned = 30;
inline constexpr double kConditionMargin = 8;

// Data from before the capture was only rounded otherwise if its sums are within this many
// roundings, and within the second figure.
inline constexpr double kRoundingsBeforeCapture = 256;
inline constexpr double kLargestEarlierRounding = 0.05;

// A moving average is a few operators on each element, and no sum.
inline constexpr double kExactAverage = 1e-13;

// An update is lost if rounding its result changes it by this share.
inline constexpr double kLostUpdate = 0.5;

// Two draws from one distribution have norms within this many standard deviations.
inline constexpr double kSigmasOfDraw = 6;

// The logarithm of a factor on one term of a loss that a rank's own statistics do not explain.
inline constexpr double kOtherTermWeight = 0.25;

// First values are copies, so their sums differ only by the order of the additions.
inline constexpr double kStartLimit = 1e-13;

// A gradient whose terms cancel keeps fp64's rounding of them. This share of the largest gradient
// is allowed to every other.
inline constexpr double kZeroGradient = 1e-13;

// With fewer columns, any row is a multiple of some other.
inline constexpr Index kFewestForDirection = 4;

// Rows of two implementations stand for the same tensor if no other is nearer, and they are within
// this share of their size. Unrelated ones are further apart than their size.
inline constexpr double kSameTensor = 0.1;

// One side's log-probabilities are called the nearer to fp64 if the other's error is this many
// times theirs.
inline constexpr double kNearer = 1.2;

// Two floating-point inputs are the same data if they agree to bf16's precision.
inline constexpr double kSameInput = 0.02;

// No activation is this large, and a mask's "minus infinity" in fp16 is.
inline constexpr double kSmallestMaskValue = 1e4;

// Choices that rounding changes are about as common as the noise is large, and never more than
// this share of the rows.
inline constexpr double kMostChangedRows = 0.33;

// The noise of 16 bits is above this. With less, a changed choice does not explain a whole
// gradient's difference, and a fused attention kernel explains none that is larger.
inline constexpr double kCoarseNoise = 1e-3;

// Two ranks that each take a whole batch have twice the data, give or take the sequences' lengths.
// A few more tokens than the reference's are a fault of the sampler or of the padding.
inline constexpr double kLargerBatch = 1.5;

// Tensors that are this far apart, relative to their size, are no copies that have drifted.
inline constexpr double kUnrelated = 0.5;

// How well a clip's factor must fit a norm, given the 1e-6 that clipping adds to it.
inline constexpr double kClipEpsilon = 1e-4;

// A kernel is wrong if its real values are this many times further from their twins than its
// inputs' were, or the other side's are. Smaller factors and errors are left to the next limit.
inline constexpr double kKernelGrowth = 12;
inline constexpr double kSmallestKernelFactor = 1e-5;
inline constexpr double kSmallestKernelError = 0.02;

// A factor is all that is wrong if the rest scatters by at most this many times the usual error.
// An error is spread over all rows if the worst has less than this many times the whole's.
inline constexpr double kScatterOfFactor = 3;
inline constexpr double kWorstRowOfSpread = 4;

// Columns are told apart by their sums. With more noise than this, over all columns together, one
// column's sum is near some other's.
inline constexpr double kColumnNoise = 1e-3;

// Rounding to fp16 and then to bf16 changes one key in sixteen, which moves their sums this far.
inline constexpr double kKeysMovedByRounding = 0.5;

// A sum under this share of the tensor's norm is mostly cancellation, and agrees by chance.
inline constexpr double kLeastTellingSum = 1e-4;

// An end result has lost precision if it is this many times further from its twin than the other
// side's. Two correct implementations are within about 5, and fp32 and bf16 are 65,536 apart.
inline constexpr double kLostPrecision = 30;

// A cast leaves an error of about 0.4 of its dtype's unit. It accounts for one that is over this.
inline constexpr double kShareOfCast = 0.125;

// A layer's error in sigmas is real if its values are at least this share of it from their twins.
// Otherwise the layer computes another formula than its class's name says.
inline constexpr double kConfirmedShare = 0.25;

// The sums of a row's errors are stored in fp32, so equal errors differ by this share of them.
inline constexpr double kStoredErrorNoise = 1e-5;

// A step's tolerance is this many times the two sides' errors together, so that other data pass.
// One side is called the more accurate if the other's error is this many times its own.
inline constexpr double kStepToleranceMargin = 3;
inline constexpr double kMoreAccurate = 1.5;

// A setting may have passed through fp32.
inline constexpr double kSameSetting = 1e-6;

// A fit proves something only with more equations than unknowns. Its weights are then good to this.
inline constexpr Index kSpareEquations = 3;
inline constexpr double kSameWeight = 1e-3;

// Queries, keys and values are stored in fp32. With more noise than the second figure, unrelated
// ones would pass for equal.
inline constexpr double kStoredHeadNoise = 2e-6;
inline constexpr double kLargestHeadNoise = 0.05;

// A table of sines and cosines in bf16 changes a rotated vector's length by up to this.
inline constexpr double kRoundedRotation = 0.005;

// A kernel is held to its wide form, and compiled code to its twins, no more finely than this. Long
// sums in fp32 have errors near the first figure, and tensor cores lose the second in theirs.
inline constexpr double kFineKernelError = 1e-4;
inline constexpr double kCoarseKernelFactor = 5e-4;

// TF32, and sums of fp8 products, cut bits off. That may shrink a correct result by this share.
inline constexpr double kTruncation = 4e-3;

// Compiled code may be this many times as far from the twins as eager code is. Of two draws of one
// number's error, one is the second figure times the other once in 15,000.
inline constexpr double kPlainGrowth = 8;
inline constexpr double kUnluckiestError = 1e4;
// Up to this many of an update's sums are left out, and no more than one for so many elements.
inline constexpr Index kFlippedUpdates = 8;

// A kernel's error grows with the length of its sums, which differs between the two sides.
inline constexpr double kSameKernelGrowth = 3;

}  // namespace shardiff
