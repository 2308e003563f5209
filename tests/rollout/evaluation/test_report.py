from html.parser import HTMLParser

from runfold.rollout.evaluation import html_report
from tests.rollout.evaluation.made_up import contender, evaluation, result


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_it_names_revisions_and_date_and_ranks_no_provider():
    judged = evaluation([result(role, 0) for role in ("candidate", "baseline")])
    text = Page(html_report(judged, ["The policy has changed."])).text

    layers = [*judged.candidate.layers.values(), *judged.baseline.layers.values()]
    others = ["v-new", "v-old", "corpus-1", "policy-1", "retention-1", "prices-1", "2026-03-04", "ranks no provider"]
    assert [each for each in (*layers, *others, "Historical", "The policy has changed.") if each not in text] == []


def test_only_scripted_results_are_labelled_so():
    scripted, real = (html_report(evaluation([result("candidate", 0, scripted=it)])) for it in (True, False))
    assert "<title>Scripted: " in scripted
    assert "The scripted provider answered" in scripted
    assert "scripted" not in real.lower()


def test_text_stays_text_and_nothing_is_loaded():
    odd = '</title></td><script>alert(1)</script><img src="x" onerror="alert(1)"> &amp;'
    breached = result("candidate", odd, breach="data_policy", served_models=[odd])
    results = [breached.model_copy(update={"notes": [odd + "\u202e\x00"]}), result("baseline", odd, error=odd)]
    html = html_report(evaluation(results, workflow=odd, candidate=contender(odd), exception=odd, actor=odd), [odd])
    page = Page(html)

    assert odd + r"\u202e\x00" in page.text
    assert page.tags.isdisjoint({"script", "img", "link", "a"})
    assert page.attributes.isdisjoint({"src", "href", "onerror"})
    assert "url(" not in html
    assert "@import" not in html
