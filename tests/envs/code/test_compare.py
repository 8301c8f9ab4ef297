import pytest

from rollgym.envs.code.compare import same_output, same_result

HUGE = b"7" * 5000


@pytest.mark.parametrize(
    "output, expected",
    [
        ("1 2\r\n3 \n\n", "1\n2 3"),
        ("0.333333", "0.333333333333"),
        ("2", "2.000"),
        ("1e-7", "0.0"),
        ("", "\n"),
    ],
)
def test_output_that_is_right(output, expected):
    assert same_output(output.encode(), expected.encode())


@pytest.mark.parametrize(
    "output, expected",
    [
        *[("None", "3"), ("NO", "YES"), ("yes", "YES"), ("1000001", "1000000"), ("3.0", "3"), ("03", "3")],
        *[("nan", "0.5"), ("inf", "0.5"), ("1e999", "1.0e998"), ("1_0.0", "10.0"), ("0.3334", "0.333333")],
        *[("2 1", "1 2"), ("1", "1 2"), ("1 2 3", "1 2"), ("", "0"), ("0", ""), ("100000", "1e5")],
    ],
)
def test_output_that_is_wrong(output, expected):
    assert not same_output(output.encode(), expected.encode())


def test_case_is_folded_only_on_request():
    assert same_output("yEs É".encode(), "YES é".encode(), ignore_case=True)
    assert same_result(b'["yes"]', b'["YES"]', ignore_case=True) and not same_result(b'"yes"', b'"YES"')


def test_results_are_compared_as_data():
    assert same_result(b'{"b":[0.3333333],"a":1}', b'{"a": 1, "b": [0.33333333333]}')
    assert same_result(b"[%s]" % HUGE, b"[ %s ]" % HUGE) and not same_result(HUGE + b"1", HUGE + b"2")
    assert same_result(b"3", b"[3]", wrapped=True) and not same_result(b"3", b"[3]")
    assert not same_result(b"1000001", b"1000000")


@pytest.mark.parametrize(
    "result",
    [b"", b"NaN", b"Infinity", b"null", b"\xff", b'"0.5"', b"9" * 400, HUGE, b"[" * 100_000],
    ids=len,
)
def test_a_strange_result_is_wrong_and_raises_nothing(result):
    assert not same_result(result, b"0.5")
