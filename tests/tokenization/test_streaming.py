import pytest
from hypothesis import given
from hypothesis import strategies as st

from jetllama.tokenization.streaming import StopChecker, TextStream


def chunks(tokenizer, ids, **options):
    stream = TextStream(tokenizer, **options)
    return [*map(stream.push, ids), stream.flush()]


def before_stop(tokenizer, text, stops):
    checker, seen = StopChecker(stops), ""
    for chunk in chunks(tokenizer, tokenizer.encode(text)):
        seen += "" if checker.found else checker.push(chunk)
    return seen + checker.flush()


@pytest.mark.parametrize(
    "text", ["def __init__(a_b)", "a\nb", "Hello big world", "龘🦙", "a != b , 'x' ."]
)
def test_chunks_join_to_the_text(tokenizer, text):
    assert "".join(chunks(tokenizer, tokenizer.encode(text))) == text


@given(data=st.data())
def test_any_ids_stream_as_they_decode(tokenizer, data):
    ids = data.draw(st.lists(st.integers(0, 299) | st.integers(0, len(tokenizer.pieces) + 5)))
    assert "".join(chunks(tokenizer, ids)) == tokenizer.decode(ids)


def test_a_continuation_keeps_its_leading_space(tokenizer):
    head, whole = tokenizer.encode("Hello"), tokenizer.encode("Hello big world")
    assert "".join(chunks(tokenizer, whole[len(head) :], fresh=False)) == " big world"


def test_an_unfinished_character_is_flushed_as_one_replacement(tokenizer):
    *streamed, flushed = chunks(tokenizer, tokenizer.encode("a🦙")[:-1])
    assert ("".join(streamed), flushed) == ("a", "\ufffd")


@pytest.mark.parametrize(
    ("stops", "seen"),
    [
        (["wo thr"], "one t"),
        (["wo thx"], "one two three"),
        (["three!"], "one two three"),
        (["ee", "ne"], "o"),
    ],
)
def test_stop_strings_span_tokens_and_held_text_is_released(tokenizer, stops, seen):
    assert before_stop(tokenizer, "one two three", stops) == seen


@given(text=st.text("ab ", max_size=20), stop=st.text("ab ", min_size=1, max_size=4))
def test_output_ends_just_before_the_first_stop(byte_level, text, stop):
    assert before_stop(byte_level, text, [stop]) == text.split(stop)[0]
