"""A template's work, output and nesting have limits."""

import pytest

from treadle.data.chat.templates import Template, variables_read
from treadle.errors import InputError

from support import chat

DOUBLING = "{% set kept = namespace(text='x') %}{% for _ in range(40) %}{% set kept.text = DOUBLED %}{% endfor %}"
TEN = "[1, 2, 3, 4, 5, 6, 7, 8, 9, 10]"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "does not end"),
        (f"{{% for a in {TEN} %}}" * 12 + "{% endfor %}" * 12, "does not end"),
        ("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}", "does not end"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'x ' * 10**7 * messages|length }}", "writes more"),
        ("{{ 10**10 * 'x' }}", "writes more"),
        ("{{ 9**(9**9) }}", "bits"),
        ("{% for a in range(9999) %}{{ messages }}{% endfor %}", "writes more"),
        ("{% set kept %}{% for a in range(9999) %}{{ messages }}{% endfor %}{% endset %}", "writes more"),
        (DOUBLING.replace("DOUBLED", "kept.text + kept.text"), "writes more"),
        (DOUBLING.replace("DOUBLED", "kept.text ~ kept.text"), "writes more"),
        ("{{ 'x'|center(10000000000) }}", "writes more"),
        ("{{ 'x'.ljust(10000000000) }}", "writes more"),
        ("{{ '%10000000000d' % 1 }}", "writes more"),
        ("{{ '{:>10000000000}'.format(1) }}", "writes more"),
        ("{{ ('x' * 100000).replace('x', 'y' * 100000) }}", "writes more"),
        ("{{ range(100000)|join('y' * 100000) }}", "writes more"),
        ("{{ " + "(" * 3000 + "1" + ")" * 3000 + " }}", "nested too deeply"),
        ("{% if true %}" * 3000 + "{% endif %}" * 3000, "nested too deeply"),
        ("{% for m in messages %}" * 30 + "{% endfor %}" * 30, "nested too deeply"),
        ("{{ " + "9" * 5000 + " }}", "cannot be read"),
        ("x" * 300_000, "the limit is 262,144"),
    ],
    ids=lambda text: text[:40],
)
def test_a_template_beyond_a_limit_is_refused_with_the_cause(source, words, monkeypatch):
    monkeypatch.setattr("treadle.settings.limits.TEMPLATE_OPERATIONS", 30_000)
    monkeypatch.setattr("treadle.settings.limits.TEMPLATE_OPERATIONS_PER_CHARACTER", 1)
    with pytest.raises(InputError, match=f"The chat template of tiny.*{words}"):
        Template(chat.tokenizer(source)).render(chat.turns("Hello", "Hi"))


def test_the_names_that_a_template_reads_are_found_within_the_same_limits():
    assert variables_read(chat.tokenizer("{{ 'x'|center(10000000000) }}{{ mood }}")) == {"mood"}


def test_the_limits_grow_with_the_conversation():
    long = "word " * 1_000_000
    assert long in Template(chat.tokenizer()).render(chat.turns("Hello", long))
    quadratic = "{% for m in messages %}{% for other in messages %}{% endfor %}{{ m.content }}{% endfor %}"
    assert Template(chat.tokenizer(quadratic)).render(chat.turns(*"x" * 1000)) == "x" * 1000
