import csv
import io
from html.parser import HTMLParser
from pathlib import Path

from harness import ROOT, SMALL, Case, main, save

NAME = '=<b>x</b>|*y*`@team`,"z"\n\033[31m'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data


class Show(Case):
    def test_a_saved_report_prints_as_it_did(self):
        self.shardiff("run clip --json clip.json")
        for command in (
            "run block " + SMALL,
            "algos --backend sim:h100 --in 128 --out 16",
            "replay clip.json",
            "diff clip.json clip.json",
            "doctor --backend cpu",
            "check clip --norms 1 1 --ranks 2 --dtype fp32",
        ):
            printed = self.shardiff(command, "--json r.json").stdout
            self.assertEqual(self.shardiff("show r.json").stdout, printed)
            self.assertIn("To reproduce", self.shardiff("show r.json --format markdown").stdout)
            self.assertFalse(
                Page(self.shardiff("show r.json --format html").stdout).attributes & {"src", "href"}
            )

    def test_pages_have_their_figures(self):
        self.shardiff("sweep", ROOT / "configs" / "sweep-small.json", "--seed 0 --dir out")
        self.assertIn("Worst verdict, by", self.shardiff("show out --format html").stdout)
        page = self.shardiff(
            "run column-linear --inject duplicate-shard --format html", status=1
        ).stdout
        self.assertIn('class="cut"', page)
        self.assertIn("distance in ULPs", page)
        self.assertIn("error against its best time", self.shardiff("algos --format html").stdout)

    def test_names_stay_text_in_every_format(self):
        for path, value in (("a", 1), ("b c'", 2)):
            save(self.dir / path, {NAME: ([2], [value, 0])})
        self.shardiff("compare a", Path("b c'"), "--json r.json", status=1)
        shown = {
            form: self.shardiff("show r.json --format", form).stdout
            for form in ("text", "markdown", "html", "csv")
        }
        visible = NAME.replace("\n", "\\x0a").replace("\033", "\\x1b")
        self.assertIn(visible, shown["text"])
        self.assertIn(visible, Page(shown["html"]).text)
        self.assertIn(r"=\<b\>x\</b\>\|\*y\*\`@<!-- -->team\`", shown["markdown"])
        self.assertIn("shardiff compare a 'b c'\\'''", shown["markdown"])
        self.assertEqual(list(csv.reader(io.StringIO(shown["csv"])))[1][0], "'" + visible)


if __name__ == "__main__":
    main()
