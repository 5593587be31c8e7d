"""Which of a question's choices an answer names."""

import re
from collections.abc import Mapping

from agentenv_trl.kit.graders.numbers import only_number
from agentenv_trl.kit.graders.text import bare, normalised

_LABELLED = re.compile(
    r"(?:option |choice )?[(\[]?(?P<label>[a-z\d])\b(?P<mark>[)\]]?[.:,;]?)(?: - | )?(?P<rest>.*)", re.IGNORECASE
)
_EXPLANATION = re.compile(r"(?:is|because|since|as)\b|\(")
_OTHERWISE = r"(?:\A[/&]? ?|\b(?i:or|and|maybe|perhaps) (?i:option |choice |maybe )?)"
_ALTERNATIVE = _OTHERWISE + r"\(?{0}(?:[).,]|\Z| (?:or|and)\b)"


def chosen_label(text: str, choices: Mapping[str, str], takes_index: bool) -> str | None:
    """`None` if the text names no choice, or more than one."""
    if (label := normalised(text).upper()) in choices:
        return label
    if found := _label_of_text(text, choices):
        return found
    # Among numbers, a wrong result must not pass for the index of the right one.
    if takes_index and label in map(str, range(len(choices))) and not any(map(only_number, choices.values())):
        return list(choices)[int(label)]
    match = _LABELLED.fullmatch(bare(text))
    if match is None or (label := match["label"].upper()) not in choices:
        return None
    rest = match["rest"]
    if named := _label_of_text(rest, choices) or _label_of_text(rest.strip("()"), choices):
        return label if choices[named] == choices[label] else None
    rest = rest.removeprefix(bare(choices[label]))
    others = f"[{re.escape(''.join(each for each in choices if each != label))}]"
    is_article = rest == match["rest"] and not (match["mark"] or not rest or _EXPLANATION.match(rest))
    is_list = re.search(rf"(?m)^\W*{others}[).]", text) or re.search(_ALTERNATIVE.format(others), rest)
    return None if is_article or is_list else label


def _label_of_text(text: str, choices: Mapping[str, str]) -> str | None:
    """Letter case and punctuation count only where they tell two choices apart, as for the genotypes Aa and AA."""
    for spelled in (str.strip, bare, normalised):
        found = [label for label, choice in choices.items() if spelled(choice) == spelled(text)]
        if len({choices[label] for label in found}) == 1:
            return found[0]
    return None
