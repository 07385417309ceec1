"""check grad-sync without clipping, against a gradient from one pass over the whole batch."""

import random

from harness import Case, faults, main, save

SIZE = 600


class OnePass(Case):
    def setUp(self):
        super().setUp()
        self.dice = random.Random(0)
        # Two micro-batches on each of two ranks.
        self.local = [[self.dice.gauss(0, 1) for _ in range(SIZE)] for _ in range(4)]

    def combined(self, *weights):
        return [
            sum(weight * term for weight, term in zip(weights, column, strict=True))
            for column in zip(*self.local, strict=True)
        ]

    def check(self, status, weights=(0.5,) * 4, noise=1e-7, on_ranks=((0.5,) * 4,) * 2):
        whole = [value + self.dice.gauss(0, noise) for value in self.combined(*weights)]
        files = [save(self.dir / "full", {"grad.w": ([SIZE], whole)})]
        for rank, own in enumerate(on_ranks):
            tensors = {
                "local.w": ([2, SIZE], self.local[2 * rank] + self.local[2 * rank + 1]),
                "grad.w": ([SIZE], self.combined(*own)),
            }
            files.append(save(self.dir / f"rank{rank}", tensors))
        return self.report("check grad-sync", *files, status=status)

    def test_a_few_roundings_from_the_mean_pass(self):
        self.assertEqual(self.check(0)["verdict"], "rounding")

    def test_a_mean_of_means_has_other_token_weights(self):
        report = self.check(1, weights=(0.4, 0.4, 0.6, 0.6))
        self.assertEqual(faults(report), ["token-weights"])
        self.assertIn("20.0%, 20.0%, 30.0%", report["causes"][0]["evidence"])

    def test_one_factor_on_every_micro_batch_is_a_scale(self):
        self.assertEqual(faults(self.check(1, weights=(0.25,) * 4)), ["wrong-scale"])

    def test_a_micro_batch_that_came_after_the_reduction_is_named(self):
        report = self.check(1, on_ranks=((0.5, 1, 0.5, 0), (0.5, 0, 0.5, 1)))
        self.assertEqual(faults(report), ["missing-reduction"])
        self.assertIn("after the sum across ranks", str(report["causes"]))

    def test_a_gap_that_the_model_might_make_is_no_pass_and_no_fault(self):
        self.assertEqual(self.check(4, noise=1e-3)["verdict"], "inconclusive")
        self.assertEqual(faults(self.check(1, noise=1)), ["inputs-differ"])

    def test_what_cannot_be_judged_is_not_passed_over_in_silence(self):
        own, other = (([SIZE], values) for values in self.local[:2])
        full = save(self.dir / "full", {"grad.w": own, "gathered.w": own})
        tensors = {"local.w": own, "grad.w": own, "gathered.w": other, "grad.b": other}
        report = self.report("check grad-sync", full, save(self.dir / "rank", tensors), status=4)
        self.assertIn("gathered.w", report["missing"][0]["what"])
        self.assertIn("has no 'grad.b'", " ".join(report["notes"]))

    def test_gradients_alone_are_refused(self):
        files = [save(self.dir / n, {"grad.w": ([SIZE], self.local[0])}) for n in ("full", "rank")]
        self.refuses("local.NAME", "check grad-sync", *files)


if __name__ == "__main__":
    main()
