"""The shop's help articles, and a search that stands for your own retrieval."""

import re
from typing import Final

PROMPT: Final = "You are a tea shop's support agent. Be brief. Go by these help articles."
ARTICLES: Final = {
    "refund return money broken": "Refunds: a person approves any above 50.00. Say so before you ask for one.",
    "where delivery shipping late": "Delivery: parcels take two to four working days.",
    "brew steep temperature": "Brewing: steep green tea for two minutes at 80 degrees.",
}


def instructions_for(question: str) -> str:
    words = set(re.findall(r"\w+", question.lower()))
    return "\n".join([PROMPT, *(text for keywords, text in ARTICLES.items() if words & set(keywords.split()))])
