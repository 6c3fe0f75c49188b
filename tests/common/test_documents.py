import pytest
import yaml

from thinkcheck.common.documents import DocumentError, load_yaml


def create_alias_levels(template):
    return "".join(
        f"a{level}: &a{level} " + template.replace("ALIAS", f"*a{level - 1}") + "\n" for level in range(1, 40)
    )


@pytest.mark.parametrize("version", ["1.1", "1.2"])
@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("a0: &a0 [x]\n" + create_alias_levels("[ALIAS,ALIAS]"), "aliases expand"),
        ("a0: &a0 {x: 1}\n" + create_alias_levels("{<<: [ALIAS,ALIAS]}"), "aliases expand"),
        (f"s: &s {'x' * 100_000}\nt: [{','.join(['*s'] * 1000)}]", "64 MB of text"),
        ("&a [*a]", "aliases expand"),
        ("{a: " * 50_000, "nested too deeply"),
        ("a: !!int x", "invalid for its type"),
        ("a: !!bool x", "invalid for its type"),
    ],
    ids=["sequences", "merges", "long-string", "cycle", "deep-mappings", "bad-int", "bad-bool"],
)
def test_yaml_beyond_a_limit_is_rejected(text, problem, version):
    with pytest.raises(DocumentError, match=problem):
        load_yaml(text, version)


def test_aliases_and_brackets_in_strings_load():
    text = f"a: &a {{x: 1}}\nb: {{<<: *a, y: *a}}\nc: '{'[' * 2000}'"
    assert load_yaml(text, "1.2") == [{"a": {"x": 1}, "b": {"x": 1, "y": {"x": 1}}, "c": "[" * 2000}]


def test_yaml_1_2_keeps_ambiguous_scalars_as_strings():
    strings = ["12:00", "1:30.5", "no", "on", "1_000", "0b1", "2027-01-08", "="]
    assert load_yaml(f"[{', '.join(strings)}]", "1.2") == [strings]
    assert load_yaml("[-1, 0.5, 1e-7, 1e21, true, null]", "1.2") == [[-1, 0.5, 1e-7, 1e21, True, None]]


def test_output_of_a_yaml_1_1_emitter_loads_as_1_2():
    values = ["089", "1e3", "0o17", "12e45678", "12:00", "no", 1e-7, 1e21, -3, False, None, ""]
    assert load_yaml(yaml.safe_dump(values), "1.2") == [values]


def test_yaml_1_1_has_its_booleans_but_no_base_60():
    assert load_yaml("[yes, 12:00, 1_000]", "1.1") == [[True, "12:00", 1000]]
