"""No file that the rendezvous reads can cost it much time or memory."""

import pytest

from kuberefit.errors import RefitError
from kuberefit.rendezvous.identity import Identity
from kuberefit.rendezvous.spec import parse

HEAD = "apiVersion: kuberefit.dev/v1alpha1\nkind: RefitJob\nspec:\n  suspend:\n"


def levels(first, level, count):
    """A list in which each item is made of the one before it."""
    later = (f"  - &n{n + 1} {level.replace('*', f'*n{n}')}\n" for n in range(count))
    return f"{HEAD}  - &n0 {first}\n{''.join(later)}"


FILES = {
    "nested aliases": (levels("x", "[*, *, *, *]", 9), "line 13 it has over 50000 values"),
    "nested merges": (levels("{a: b}", "{<<: [*, *, *, *]}", 9), "over 50000 values"),
    "a long text used often": (levels("x" * 100_000, "[*, *]", 4), "or 1 MiB"),
    "a chain of aliases": (levels("x", "[*]", 100), "nested over 64 deep"),
    "an alias of itself": (HEAD + "    &a [*a]", "line 5 has an alias within what it names"),
    "a long number": (HEAD + "    0x" + "f" * 5000, "line 5 has a number of over 64"),
    "a long time of day": (HEAD + "    1" + ":1" * 5000, "line 5 has a number of over 64"),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_small_spec_that_stands_for_a_huge_one_is_refused(kind):
    content, complaint = FILES[kind]
    with pytest.raises(RefitError, match=complaint):
        parse(content.encode())


def test_a_spec_may_use_aliases_and_its_name_reaches_the_policy():
    spec = " &yes true\n  inference: {serveInitialWeights: *yes}\nmetadata: {name: grpo}"
    policy = parse((HEAD.rstrip() + spec).encode()).policy
    assert (policy.suspend, policy.serve_initial_weights, policy.job) == (True, True, "grpo")


def test_an_identitys_file_with_no_end_is_refused_by_name(tmp_path):
    Identity.generate().save(tmp_path)
    with (tmp_path / "token").open("ab") as file:
        file.truncate(1 << 20)
    with pytest.raises(RefitError, match="token has over 64 KiB"):
        Identity.load(tmp_path)
