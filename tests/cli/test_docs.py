"""Runs the commands that the README and docs show, and checks the layering that they describe."""

import re
import shlex
from pathlib import Path

from harness import ROOT, Case, main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


class Docs(Case):
    def test_every_command_gives_the_status_and_output_shown(self):
        (self.dir / "configs").symlink_to(ROOT / "configs")
        (self.dir / "tests").symlink_to(ROOT / "tests")
        ran = 0
        # test_tutorials.py follows the tutorials, runs verify, and makes the captures in runs/.
        for page in (page for page in PAGES if not page.name.startswith("tutorial")):
            for block, shown in re.findall(
                r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", page.read_text(), re.DOTALL
            ):
                for line in re.findall(r"^shardiff (?!verify|.*runs/)(.*)", block, re.MULTILINE):
                    with self.subTest(page=page.name, command=line):
                        # As Paths, each is kept as one word.
                        arguments = map(Path, shlex.split(line, comments=True))
                        printed = self.shardiff(
                            *arguments, status=int(line.partition("# exits ")[2] or 0)
                        ).stdout
                        # Columns and line breaks follow from lines that a page may leave out.
                        for quoted in shown.splitlines():
                            self.assertIn(" ".join(quoted.split()), " ".join(printed.split()))
                        ran += 1
        self.assertGreater(ran, 20)

    def test_links_lead_to_a_file_and_its_heading(self):
        for page in PAGES:
            for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([\w-]+))?\)", page.read_text()):
                target = page.parent / name if name else page
                self.assertTrue(target.exists(), f"{page.name}: {name}")
                if anchor:
                    headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                    anchors = [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
                    self.assertIn(anchor, anchors, page.name)

    def test_every_cause_has_an_example_and_a_fix(self):
        causes = re.findall(r'Cause::\w+, "([\w-]+)"', (ROOT / "src/config/causes.cpp").read_text())
        rows = re.findall(
            r"(?m)^\| `([\w-]+)` \| .+ \| .+ \|$", (ROOT / "docs/causes.md").read_text()
        )
        self.assertGreater(len(causes), 20)
        self.assertCountEqual(rows, causes)

    def test_includes_flow_one_way(self):
        order = re.findall(
            r"^\| `(\w+)/` \|", (ROOT / "docs" / "architecture.md").read_text(), re.MULTILINE
        )
        self.assertEqual(
            set(order), {path.name for path in (ROOT / "src").iterdir() if path.is_dir()}
        )
        for position, folder in enumerate(order):
            for path in [
                *(ROOT / "src" / folder).rglob("*.c*"),
                *(ROOT / "include" / "shardiff" / folder).rglob("*.hpp"),
            ]:
                included = set(re.findall(r'#include "shardiff/(\w+)/', path.read_text()))
                self.assertLessEqual(included, set(order[: position + 1]), path)

    def test_the_judge_names_no_operator_and_no_role(self):
        ops = "".join(path.read_text() for path in (ROOT / "src" / "ops").rglob("*.cpp"))
        roles = set(re.findall(r'\{"([\w.]+)",\s+[\w:]+,\s+Phase::', ops))
        roles |= {"total_norm", "grad.", "clipped."}  # clip makes its roles from the names it finds
        self.assertLessEqual({"input", "weight", "grad_bias"}, roles)
        usage = self.shardiff("run --help").stdout
        operators = set(re.findall(r"[\w-]+", usage.partition("OP is one of")[2].partition(".")[0]))
        self.assertLessEqual({"row-linear", "all-reduce"}, operators)
        for path in [
            *(ROOT / "src" / "judge").rglob("*.?pp"),
            *(ROOT / "include" / "shardiff" / "judge").rglob("*.hpp"),
        ]:
            code = re.sub(r"//.*", "", path.read_text())
            self.assertFalse(set(re.findall(r'"([\w.-]+)"', code)) & (roles | operators), path)
            self.assertNotRegex(code, r"(Linear|Norm|Clip|Average|AllReduce|Gelu)Formula", path)


if __name__ == "__main__":
    main()
