"""No template runs away, and none that a model has comes near the limits."""

import pytest

from raytok.chat.habits import habits_of
from raytok.chat.template import Template
from raytok.errors import InputError
from tests.assets import in_own_process, sample, trl_templates

BIG = "{% set big = 'a' * 1000000 %}"
TURNS = (
    "{% set ns = namespace(v=START) %}{% for _ in range(200) %}{% set ns.v = STEP %}{% endfor %}"
)
SLOW = [
    "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(99) }}",
    BIG + "{% for a in range(100000) %}{% if big.upper() %}{% endif %}{% endfor %}",
]
LARGE = [
    BIG + "{% for a in range(100000) %}{{ big }}{% endfor %}",
    BIG + "{% set all %}{% for a in range(100000) %}{{ big ~ a }}{% endfor %}{% endset %}",
    "{% for a in range(100000) %}" + "b" * 100_000 + "{% endfor %}",
    "{% for a in range(9999) %}{{ '" + "b" * 100_000 + "' }}{% endfor %}",
    *(
        TURNS.replace("START", start).replace("STEP", step) + "{{ ns.v == ns.v[::-1] }}"
        for start, step in [
            ("'a'", "ns.v + ns.v"),
            ("'a'", "ns.v ~ ns.v"),
            ("[1]", "ns.v + ns.v"),
            ("[1]", "[] + [ns.v, ns.v]"),
            ("[1]", "(ns.v, ns.v)"),
            ("[1]", "dict(a=ns.v, b=ns.v)"),
            ("'a'", "ns.v | tojson"),
            ("3", "ns.v * ns.v"),
        ]
    ),
    "{% set a = 'a' %}" + "{% set a = a + a %}" * 60,
    "{{ 'a'" + " | tojson" * 40 + " }}",
    *(
        f"{BIG}{{{{ {value} }}}}"
        for value in [
            "'a' * 10**10",
            "10**10 * [1]",
            "9 ** (9**12)",
            "'a' | center(10**10)",
            "'a'.ljust(10**10)",
            "('a' | attr('zfill'))(10**10)",
            "range(9999) | map('center', 10**6) | list",
            "('\\n' * 99999) | indent(99999, blank=true)",
            "[1] | batch(10**10, 0) | list",
            "big | replace('a', big)",
            "big.replace('', big)",
            "big.translate({97: big})",
            "big.join(big)",
            "big | join(big)",
            "'%9999999999s' % 1",
            "'%*s' | format(10**10, 1)",
            "'{:9999999999}'.format(1)",
            "'{:{}}'.format(1, 10**10)",
            "('{0}' * 99999).format(big)",
            "[[1]] | tojson(indent=10**10)",
        ]
    ),
]


def test_a_runaway_template_is_refused_in_little_time_and_memory():
    output, peak = in_own_process(
        "import resource",
        "from raytok.chat.jinja import budget",
        "from raytok.chat.template import Template",
        "from tests.chat.jinja.test_budget import LARGE, SLOW",
        "resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))",
        "resource.setrlimit(resource.RLIMIT_CPU, (30, 30))",
        "for source in SLOW + LARGE:",
        "  budget.BASE_SECONDS = 0.05 if source in SLOW else 9",
        "  try: print(len(Template(source, 'it', ()).render({'messages': []})))",
        "  except raytok.InputError as error: print(error)",
    )
    for source, line in zip(SLOW + LARGE, output.splitlines(), strict=True):
        assert ("it has run for" if source in SLOW else "it makes") in line, source[-100:]
    assert peak < 400e6


def test_the_limits_grow_with_the_chat():
    template = Template("{% for m in messages %}{{ m.content * 10 }}{% endfor %}", "it", ())
    chat = [{"role": "user", "content": "a" * 2_000_000}]
    assert template.render({"messages": chat}) == "a" * 20_000_000
    with pytest.raises(InputError, match="the limit for this input"):
        Template(template.source.replace("10", "30"), "it", ()).render({"messages": chat})


def test_models_templates_take_long_chats():
    chat = [{"role": role, "content": "Tide. " * 20} for role in ("user", "assistant") * 1000]
    for path in sample(sorted(trl_templates().glob("*.jinja")), 8):
        template = Template(path.read_text(), path.name, (("bos_token", ""), ("eos_token", "")))
        if not habits_of(template).needs_parts:
            assert template.render({"messages": chat, "tools": None}).count("Tide.") == 40_000
