"""Builds the Lark rules for a reply: optional thinking, and then the constrained answer.

One grammar covers both. Switching a grammar on after the thinking could not be done between two
drafts of one step.
"""

import re
from collections.abc import Sequence

from draftline.errors import OptionError
from draftline.grammar.lark import Lark, json_rule, quote, schema_fault
from draftline.options import Options
from draftline.text.thoughts import ThoughtSplitter
from draftline.text.tokenizer import Tokenizer

_GBNF_ROOT = re.compile(r"^\s*root\s*::=", re.MULTILINE)
_LAYOUT = r"/\n{1,2}/"


def constraint_rule(lark: Lark, options: Options) -> str:
    """A rule for the answer that `json_schema`, `regex`, `choices` or `grammar` describes."""
    from llguidance import regex_to_lark
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if options.json_schema is not None:
        assert not isinstance(options.json_schema, bool)
        if fault := schema_fault(options.json_schema):
            raise OptionError("json_schema", f"cannot be enforced: {fault}")
        return lark.rule(json_rule(options.json_schema))
    if options.regex is not None:
        return lark.rule(f"/{regex_to_lark(options.regex, 'dw')}/" if options.regex else '""')
    if options.choices is not None:
        return lark.rule(" | ".join(map(quote, options.choices)))
    assert options.grammar is not None
    source = options.grammar.removeprefix("\ufeff")
    try:
        source = gbnf_to_lark(source) if _GBNF_ROOT.search(source) else source
    except Exception as error:  # the converter has no error class of its own
        raise OptionError("grammar", f"is not valid GBNF: {error}") from None
    return lark.rule(f"%lark {{\n{source}\n}}")


def after_thinking(
    lark: Lark, tokenizer: Tokenizer, prompt: Sequence[int], answer: str, is_text: bool
) -> str:
    """Lets thinking precede a chat's answer, unless the prompt has closed it.

    An answer that `is_text` takes the line breaks after the closing mark as part of itself.
    """
    splitter = ThoughtSplitter(tokenizer, prompt)
    marks = splitter.marks
    thought = f"{lark.until(marks.close)} {'' if is_text else _LAYOUT + '?'}"
    if splitter.thinking:
        return f"{thought} {answer}"
    if splitter.closed_by_prompt or not splitter.tokens:
        return answer
    return f"({lark.literal(marks.open)} {thought})? {answer}"
