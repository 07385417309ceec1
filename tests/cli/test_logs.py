"""algos --log. The lines have the format of cuBLASLt's trace, and invented values."""

import textwrap

from harness import FILES, Case, main, trace


def line(a="type=R_8F_E4M3", b="type=R_8F_E4M3", compute="transa=OP_T", algo="", beta="0"):
    stages = "128xAUTO" if "8F" in a else "64xAUTO"
    return (
        "[2026-01-02 03:04:05][cublasLt][1][Trace][cublasLtMatmul] "
        f"A=0X1000 Adesc=[{a} rows=128 cols=128 ld=128] "
        f"B=0X2000 Bdesc=[{b} rows=128 cols=48 ld=128] "
        "C=0X0 Cdesc=[type=R_16BF rows=128 cols=48 ld=128] "
        "D=0X3000 Ddesc=[type=R_16BF rows=128 cols=48 ld=128] "
        f"computeDesc=[computeType=COMPUTE_32F scaleType=R_32F {compute}] "
        f"algo=[algoId=66 tile=MATMUL_TILE_64x48 stages=MATMUL_STAGES_{stages}{algo}] "
        f"workSpace=0X0 workSpaceSizeInBytes=0 beta={beta} outOfPlace=1 stream=0X0\n"
    )


BF16 = {"a": "type=R_16BF", "b": "type=R_16BF"}
OTHER_PROBLEMS = {
    "fastAccumulationFlag=1": line(compute="transa=OP_T fastAccumulationFlag=1"),
    "aScaleMode=VEC32_UE8M0": line(compute="transa=OP_T aScaleMode=VEC32_UE8M0"),
    "epilogue=EPILOGUE_GELU_BIAS": line(compute="transa=OP_T epilogue=EPILOGUE_GELU_BIAS"),
    "emulationDesc.strategy=EAGER": line(compute="transa=OP_T emulationDesc=[strategy=EAGER]"),
    "dScalePointer": line(compute="transa=OP_T dScalePointer=0x7f00"),
    "novel=A|B": line(compute="transa=OP_T novel=A | B"),
    "B.type=e5m2": line(b="type=R_8F_E5M2"),
    "A.order=ORDER_ROW": line(a="type=R_8F_E4M3 order=ORDER_ROW"),
    "beta=0.5": line(beta="0.5"),
    "beta=?": line(beta="?"),
}


class Logs(Case):
    def read(self, *texts, status=0):
        for number, text in enumerate(texts):
            (self.dir / str(number)).write_text(text)
        logs = [f"--log {number}" for number in range(len(texts))]
        return self.report("algos --backend sim:h100", *logs, status=status)

    def test_changed_algorithms_are_listed_with_their_schedules(self):
        first = "noise\n" + 2 * trace(64, 66) + trace(32, 66) + trace(16, 66)[:90]
        report = self.read(first, trace(64, 66) + trace(32, 41))
        self.assertEqual(
            [change["problem"] for change in report["changed"]], ["forward 8x32x256 bf16"]
        )
        self.assertEqual([g["schedule"] for g in report["gemms"]], ["serial"] * 3 + ["not known"])
        self.assertEqual((report["verdict"], report["gemms"][0]["calls"]), ("rounding", 2))
        self.assertIn("could not be read", report["notes"][0])
        self.shardiff(report["gemms"][0]["command"].removeprefix("shardiff"))
        self.refuses("CUBLASLT_LOG_MASK=2", "algos --log", FILES / "index.json")

    def test_every_field_that_can_change_bits_is_part_of_the_problem(self):
        for setting, other in OTHER_PROBLEMS.items():
            with self.subTest(setting):
                report = self.read(line(), other, status=1)
                plain, changed = report["gemms"]
                self.assertEqual((report["verdict"], changed["settings"]), ("changed", [setting]))
                self.assertIn(setting, report["changed"][0]["second"][0])
                self.assertEqual(
                    (plain["schedule"], changed["schedule"]), ("promote-every=128", "not known")
                )
                self.assertNotIn("command", changed)

    def test_an_unknown_field_of_an_algorithm_is_a_change_and_has_no_schedule(self):
        for field in (" schedulingMode=1", " novel=2", " reductionScheme=NOVEL"):
            report = self.read(line(), line(algo=field))
            self.assertEqual(
                (report["verdict"], report["gemms"][1]["schedule"]), ("rounding", "not known")
            )
        fewer = line(compute="transa=OP_T smCountTarget=114")
        self.assertEqual(self.read(line(), fewer)["changed"][0]["what"], "algorithm")

    def test_addresses_and_strides_are_no_change(self):
        scaled = line(compute="transa=OP_T aScalePointer=0x7f00")
        moved = (
            scaled.replace("0x7f00", "0x8a00")
            .replace("0X1000", "0X9000")
            .replace("ld=128", "ld=256")
        )
        report = self.read(scaled, moved)
        self.assertEqual(
            (report["verdict"], report["gemms"][0]["schedule"]), ("identical", "promote-every=128")
        )

    def test_a_verdict_claims_only_what_was_compared(self):
        self.assertEqual(self.read(line())["verdict"], "listed")
        self.assertEqual(self.read(line(), line() + trace(8, 66))["verdict"], "same")
        self.assertEqual(self.read(line(), trace(8, 66), status=4)["verdict"], "inconclusive")

    def test_a_pass_is_named_only_where_the_log_shows_it(self):
        def passes(*lines):
            return [gemm["pass"] for gemm in self.read("".join(lines))["gemms"]]

        batched = line(**BF16).replace("ld=128]", "ld=128 batchCount=4]")
        by_rows = line(a="type=R_16BF order=ORDER_ROW", b="type=R_16BF")
        untransposed = line(**BF16, compute="")
        self.assertEqual(passes(line(), batched, by_rows, untransposed), ["other"] * 4)
        self.assertEqual(passes(untransposed, line(**BF16)), ["grad_input", "forward"])
        for epilogue, named in (
            ("BIAS", "forward"),
            ("DGELU", "grad_input"),
            ("BGRADB", "grad_weight"),
        ):
            self.assertEqual(
                passes(line(compute=f"transa=OP_T epilogue=EPILOGUE_{epilogue}")), [named]
            )

    def test_a_pasted_log_reads_as_the_file_does(self):
        lines = [line(beta="1"), OTHER_PROBLEMS["aScaleMode=VEC32_UE8M0"], line(**BF16)]
        expected = self.read("".join(lines))["gemms"]
        pastes = [
            "".join(
                end.join(textwrap.wrap(text, 90, break_long_words=False)) + "\nloss=0.5\n"
                for text in lines
            )
            for end in ("\n", " \n", " \\\n", "\r\n    ", "\n\n")
        ]
        pastes += [
            "".join(
                text[at : at + width] + "\n" for text in lines for at in range(0, len(text), width)
            )
            for width in range(64, 100)
        ]
        for text in pastes:
            self.assertEqual(self.read(text)["gemms"], expected, text)


if __name__ == "__main__":
    main()
