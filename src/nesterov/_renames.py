"""A host's names for the keywords of a rule."""

import re
from collections.abc import Mapping
from typing import Any

from nesterov.rules import Rule


class Renames:
    """`Renames(b1="betas[0]", b2="betas[1]")` says that a host's `b1` and `b2` are the rule's `betas`."""

    def __init__(self, **labels: str) -> None:
        self._labels = labels

    def keywords(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The rule's keywords for the host's arguments."""
        keywords = {name: value for name, value in arguments.items() if name not in self._labels}
        for name, label in self._labels.items():
            if name in arguments:
                keyword, is_member, _ = label.partition("[")
                keywords[keyword] = (*keywords.get(keyword, ()), arguments[name]) if is_member else arguments[name]
        return keywords

    def shown(self, label: str) -> str:
        names = [name for name, own in self._labels.items() if label in (own, own.partition("[")[0])]
        return " and ".join(names) or label

    def check(self, rule: Rule, keywords: Mapping[str, Any], *, lenient: bool) -> None:
        try:
            rule.check(keywords, lenient=lenient, shown_as=self.shown)
        except ValueError as error:  # a validator writes its own message, with the rule's names
            error.args = (re.sub(r"\w+", lambda word: self.shown(word[0]), str(error)),)
            raise
