#pragma once

#include <algorithm>

#include "shardiff/numeric/dtype.hpp"

// Every number that decides a verdict, a cause or a piece of advice, for the judge and for the
// operators' hypotheses. They are choices, not derivations: after changing one, run the benchmark
// of verdicts. Sizes of samples and searches, and terms of a noise formula, stand where they are
// used.
namespace shardiff {

// ---- The three tests

// A correct result's rms error stays under this many sigmas, plus kRmsChance / sqrt(n) for the
// luck of a few elements.
inline constexpr double kRmsLimit = 1.5;
inline constexpr double kRmsChance = 4.5;

// The largest error, in sigmas. It was measured up to 2^kMeasuredDoublings elements, and the
// largest of n errors keeps growing beyond.
inline constexpr double kMaxSigmas = 6;
inline constexpr double kMeasuredDoublings = 26;
inline constexpr double kSigmasPerDoubling = 0.25;

// Standard errors by which any fitted slope, factor or shift must stand out. Among millions of
// rows and columns, chance reaches 5.
inline constexpr double kStandardErrors = 6;

// With fewer distinct values, a standard error is itself a guess.
inline constexpr Index kFewestForSlope = 32;

// The share of the model's variance that a slope's standard error always includes, so that it is
// not zero where nearly every element is exact.
inline constexpr double kModelledShare = 0.04;

// Sigmas of an fp32 sum's error that may have one sign in every element.
inline constexpr double kDriftSigmas = 1.5;

// Operands that were truncated, not rounded, each shrink by up to two units.
inline constexpr double kOperandUnitsInSlope = 4;

// Fewer rows or columns than this do not average out an error that each shares among its elements.
inline constexpr Index kEnoughToAverage = 16;

// In a longer chain of narrow additions, errors that all have one sign are a loss of precision,
// not bad luck.
inline constexpr Index kLongestLuckyChain = 16;

// A replayed ring's slope counts beyond this many standard errors. The margin is for the rest of
// the tensor, and for orders that were not replayed.
inline constexpr double kReplayedSlopeErrors = 3.5;
inline constexpr double kReplayedSlopeMargin = 1.25;

// ---- The stated power

// kMaxSigmas, half as much again for a replayed sum, and 3 for the error that is there already.
inline constexpr double kSigmasAlwaysFound = 12;

// kStandardErrors, about 2 for bad luck, and the rest for an estimate that comes out high.
inline constexpr double kPowerErrors = 11;

// With fewer, a fault in one row or one shard looks like noise in all of them.
inline constexpr Index kRowsThatShowSpread = 8;
inline constexpr Index kElementsThatShowSpread = 64;

// Noise above this share of a result's size gets a note, and is too coarse to fit a constant in.
inline constexpr double kWeakPass = 0.05;

// A result that is this noisy, as the gradient of an attention key's offset is, is all noise, so a
// relative error in it means nothing.
inline constexpr double kAllNoise = 0.5;

// ---- When a hypothesis counts

// A result that only just fails passes again under nearly any small change. So a cause must bring
// each test that failed down to this share of its figure.
inline constexpr double kMendedSigmas = 0.7;
inline constexpr double kMendedSlope = 0.5;

// A look-alike must leave this share of the error, or less, to be named in place of the first.
inline constexpr double kClearlyCloser = 0.95;

// Of candidates for a single number, a later one must be closer by this many sigmas.
inline constexpr double kCloserBySigmas = 0.5;

// With more single candidates than this, one would fit a 16-bit number by chance.
inline constexpr Index kMostCandidates = 8;

// One free parameter fits nearly any few numbers, and a choice among many fits a few more.
inline constexpr Index kFewestToFit = 8;
inline constexpr Index kFewestToSearch = 16;

// With fewer different rows, a constant in a statistic and a factor on the result are the same
// thing.
inline constexpr Index kFewestDistinctRows = 3;

// A pass is searched for hidden causes from this many roundings, or above the rms that correct
// 16-bit sums stay below, or if more elements miss the nearest value than one rounding explains.
inline constexpr Index kLongRing = 32;
inline constexpr double kUsualRms = 0.62;
inline constexpr double kUsualInexact = 0.15;

// ---- The form of rounding errors

// Gaussian errors have a kurtosis of 3, and roundings of real activations up to this. Beyond it,
// or beyond this many times the rms, a few elements carry the error.
inline constexpr double kMostKurtosis = 25;
inline constexpr double kMostPeakOverRms = 16;

// An error has low rank if its first singular value holds this many times the share that chance
// gives it, or nearly all.
inline constexpr double kLowRankOverChance = 3;
inline constexpr double kLowRankShare = 0.85;

// Where a smaller share of the values is distinct, even rounding errors have low rank.
inline constexpr double kFewestDistinctShare = 0.25;

// Another order of fp32 sums flips a narrow result only near a tie. More flips than this mean that
// a cast moved.
inline constexpr double kMostFlippedByOrder = 0.1;

// ---- Factors and weights

// A fitted factor below this is a result of zeros, which has no one cause.
inline constexpr double kZeroFactor = 1e-9;

// How near a fitted factor must be to a count of ranks. For a whole result that count is then
// tested, so the slack is wide. For a shard it replaces the fit, and for fp8 it rules truncation
// out.
inline constexpr double kCountSlack = 0.05;
inline constexpr double kCountSlackOfShard = 0.002;
inline constexpr double kCountSlackOfFp8 = 0.02;

// Shards are only about equal in size, so one shard's share of a total is within this of 1 /
// ranks.
inline constexpr double kUnevenShards = 0.15;

// Standard errors by which one rank's weight must differ from 1. It is one choice among up to
// 1,024.
inline constexpr double kWeightErrors = 8;

// A weight is taken for a whole number within kCountErrors standard errors of it, but always
// within the least and never beyond the most of these distances.
inline constexpr double kCountErrors = 4;
inline constexpr double kLeastCountDistance = 0.01;
inline constexpr double kMostCountDistance = 0.3;
constexpr double count_distance(double error) {
  return std::min(kMostCountDistance, kLeastCountDistance + (kCountErrors * error));
}

// A term with less of its square beyond the other terms cannot be given a weight of its own.
inline constexpr double kLeastOwnShare = 1e-9;

// Weights must cut the squared error to this share. A fault in a few elements leaves nearly all.
inline constexpr double kLeftWithWeights = 0.25;

// ---- Terms and shards

// Leaving a run of terms out must cut the squared error to this share, and to that share of what a
// plain factor leaves.
inline constexpr double kLeftWithoutRun = 0.25;
inline constexpr double kLeftBesideFactor = 0.8;

// Two shards whose relative difference is below this are worth testing against the reference.
// Unrelated ones differ by 1.4.
inline constexpr double kRoughlySame = 0.05;

// Smaller shards or slices match others by chance.
inline constexpr Index kFewestInShard = 4;

// ---- Slices that are added in 16 bits

// A tensor core takes 16 terms a step, so a product that is rounded more often than every other
// step has a 16-bit accumulator. Split-K rarely goes beyond kMostSlices, or twice that in a long
// sum.
inline constexpr Index kFewestProductsInSlice = 32;
inline constexpr Index kFewestTermsInSlice = 8;
inline constexpr Index kMostSlices = 16;
inline constexpr Index kLongSum = 4096;

// Micro-batches may be as small as one token, and more than this many are rare.
inline constexpr Index kMostMicroBatches = 64;

// The most slices leave up to 0.55 sigmas. More, within the same limits, is a narrow accumulator.
inline constexpr double kMostRmsOfSlices = 0.58;

// Values must be those of a replay, or of a narrow type, in all but one of this many. fp32's own
// errors flip a rounding now and then, and a wrong replay misses about half.
inline constexpr Index kOneMissIn = 10;

// Distinct values that rule out a chance match among a few hundred ways of slicing, and elements
// that give an estimate of the roundings.
inline constexpr Index kFewestToReplay = 48;
inline constexpr Index kFewestToEstimate = 32;

// Roundings that a passing sum may show with no slices. An addend that follows the rounding is one
// more.
inline constexpr double kRoundingsOfOneSum = 0.7;
inline constexpr double kRoundingsWithAddend = 1.5;

// A result that shows fewer roundings to a type than this was not rounded to it.
inline constexpr double kNoRounding = 0.1;

// ---- Narrow arithmetic

// An allowance must be about as large as the error: with less than this rms left, it is too wide
// to say anything. That for unknown operands is the widest, and so has the narrowest band.
inline constexpr double kLeastRmsOfAllowance = 0.1;
inline constexpr double kLeastRmsOfOperands = 0.25;
inline constexpr double kMostRmsOfOperands = 1.3;
inline constexpr double kMostKurtosisOfOperands = 8;

// Above this rms, the next larger number of an accumulator's steps is the better account.
inline constexpr double kMostRmsOfSteps = 0.9;

// Terms that a tensor core adds before it rounds.
inline constexpr Index kTermsInStep = 16;

// The share of the error that may remain after replaying a narrow accumulator, and after casting
// the operands. The replay must cover kFewestSteps steps, on enough distinct values to show that
// gain.
inline constexpr double kLeftByAccumulator = 0.8;
inline constexpr double kLeftByCast = 0.9;
inline constexpr Index kFewestSteps = 4;
inline constexpr Index kFewestForAccumulator = 200;

// Rounding the ranks' partial sums must not take the reference further away. A mean's terms may be
// divided before they are rounded, which the replay does not know, so there it may.
inline constexpr double kLeftWithoutPartials = 0.995;
inline constexpr double kLeftWithoutPartialsOfMean = 0.5;

// An allowance that is a worst case, of one rounding or one replayed sum, holds to about this many
// sigmas.
inline constexpr double kSigmasOfWorstCase = 1.2;

// Truncation can only shrink a result, so a slope above this is something else.
inline constexpr double kMostSlopeOfTruncation = 0.01;

// One factor in each row must account for this share of the squared error.
inline constexpr double kRowFactorsShare = 0.99;

// Factors that come from rounding each row's statistic have an rms between these shares of a unit,
// and none is beyond kRowFactorPeak times it. One row in kRowsPerSign errs each way by
// kClearRowFactor of it.
inline constexpr double kLeastRowFactor = 0.1;
inline constexpr double kMostRowFactor = 0.6;
inline constexpr double kRowFactorPeak = 4;
inline constexpr Index kRowsPerSign = 8;
inline constexpr double kClearRowFactor = 0.25;

// ---- Operands, which have no reference

// "A few roundings", in units of roundoff: of the rms difference, of each element's own size, and
// of the tensor's rms in any one element.
inline constexpr double kFewRoundings = 4;
inline constexpr double kRoundingsOfElement = 8;
inline constexpr double kRoundingsOfPeak = 24;

// An fp32 sum of thousands of terms gathers about this many roundings.
inline constexpr double kRoundingsOfWideSum = 32;

// Where a few tokens carry a tensor, or one element more than 1 / kMostCarriedByOne of its energy,
// their rounding looks like a factor.
inline constexpr Index kFewTokens = 4;
inline constexpr double kMostCarriedByOne = 16;

// The standard deviation of normal numbers, over their median size.
inline constexpr double kDeviationOverMedian = 1.5;

// How much one layer may amplify the relative difference of its operands.
inline constexpr double kMostAmplification = 6;

// A side whose strict rms is above this is as inaccurate as one that fails narrowly.
inline constexpr double kMostOfCorrectCode = 0.7;

// A result of another computation, such as one pass over a whole batch, may differ by this many of
// the roundings that such arithmetic gathers. A deep model in 16 bits can amplify those to a few
// percent, so only a difference beyond kSurelyOther proves a fault.
inline constexpr double kRoundingsOfOtherPass = 2;
inline constexpr double kSurelyOther = 0.2;

// ---- Growth between layers

// A difference that grows by the first factor is a fault, and by the second gets a note. Growth is
// measured from the largest difference so far, or from one rounding.
inline constexpr double kCertainGrowth = 20;
inline constexpr double kDoubtfulGrowth = 6;

// An fp32 function between two layers, such as another attention kernel, may be this far off and
// still be right.
inline constexpr double kSmallestCertain = 1e-3;
inline constexpr double kSmallestDoubtful = 1e-5;

// A loss such as DPO's is a steep function of one long sum, whose error then scales every
// gradient, by up to kMostFromLoss. So after any difference, a factor must be larger to be a
// fault.
inline constexpr double kLossGrowth = 200;
inline constexpr double kMostFromLoss = 0.4;
inline constexpr double kSmallestIfLater = 0.45;

// A gate near a tie is zero on one side only. It counts from kLeastGate of the rms. More such
// zeros than kMostFlipped of all, plus a few, are a mask or a lost region.
inline constexpr double kLeastGate = 1.0 / 64;
inline constexpr double kMostFlipped = 0.01;
inline constexpr double kFewFlips = 3;

// ---- Suggested tolerances. The `tolerances` test measures these on 1,000 other seeds

// Other seeds stay within this many times the largest excess that was seen, and this many times
// the rms difference.
inline constexpr double kHeadroom = 3.5;
inline constexpr double kRmsHeadroom = 12;

// Differences show their own spread from this many, if they are in one element of kCommonOneIn.
inline constexpr Index kEnoughDifferences = 100;
inline constexpr Index kCommonOneIn = 20;

// Sums are nearly exact if only one element in kRareOneIn differs, and the rms is below this.
inline constexpr double kNearlyExactRms = 0.1;
inline constexpr Index kRareOneIn = 100;

// Otherwise the tolerance is this many of the model's largest sigma.
inline constexpr double kModelSigmas = 3;

// The margin on the error that a tolerance is said to catch. One that catches only more than
// kGrossError is not suggested.
inline constexpr double kCatchMargin = 1.1;
inline constexpr double kGrossError = 0.25;

}  // namespace shardiff
