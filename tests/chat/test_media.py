"""An image takes as many ids as the caller says, or the chat is refused."""

import pytest

from raytok import DatasetError, InputError, SettingsError
from tests.assets import expected, folder, loaded, renderer
from tests.chat.test_reading import by_transformers, trl
from tests.jobs import A, U, job

pytestmark = pytest.mark.slow

IMAGE, WHAT = {"type": "image"}, {"type": "text", "text": "What?"}
CHAT = [U([IMAGE, WHAT]), A("A pier."), U([WHAT, IMAGE])]
PAD = "<|image_pad|>"


@pytest.fixture
def options():
    return {"chat_template": trl("qwen3_vl")}


def expanded(chat, counts, options):
    """As Qwen's processor does it: in the text, before that is encoded."""
    first, *rest = (
        renderer("qwen3")
        .apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **options)
        .split(PAD)
    )
    text = first + "".join(PAD * count + after for count, after in zip(counts, rest, strict=True))
    return expected(folder("qwen3"), [text], False)[0]


def test_each_images_placeholder_is_repeated_in_chats_and_rollouts(options):
    tokenizer, wanted = loaded("qwen3"), expanded(CHAT, [196, 64], options)
    assert tokenizer.encode_chat(CHAT, image_tokens=[196, 64], **options) == wanted
    rollout = tokenizer.rollout(CHAT[:1], image_tokens=[196], **options)
    rollout.add_sampled(*expected(folder("qwen3"), ["A pier.<|im_end|>"], False))
    with pytest.raises(InputError, match="pass image_tokens"):
        rollout.add_messages(CHAT[2:])
    rollout.add_messages(CHAT[2:], image_tokens=[64])
    assert rollout.ids == wanted


def test_a_user_who_types_the_placeholder_adds_no_image(options):
    chat = [U([IMAGE, {"type": "text", "text": PAD}])]
    ids = loaded("qwen3").encode_chat(chat, image_tokens=[3], **options)
    assert ids.count(loaded("qwen3").token_to_id(PAD)) == 3


@pytest.mark.parametrize(
    ("chat", "keywords", "message"),
    [
        (CHAT, {}, "pass image_tokens"),
        (CHAT, {"drop": ["messages"]}, "pass image_tokens"),
        (CHAT, {"image_tokens": [4]}, "has 1 numbers, and the chat has 2 images"),
        (CHAT, {"image_tokens": [4, 0]}, "at least 1 for each image"),
        (CHAT, {"image_tokens": [4, 1 << 40]}, "at most 16,777,216"),
        (CHAT, {"image_tokens": [40, 40], "max_length": 50}, "with images cannot be cut"),
        ([U("Hi")], {"image_tokens": [4]}, "writes no image"),
        ([U([{"type": "video"}])], {"image_tokens": [4]}, "the chat has video"),
    ],
)
def test_ids_that_no_model_would_take_are_refused(options, chat, keywords, message):
    with pytest.raises((InputError, SettingsError), match=message):
        loaded("qwen3").encode_chat(chat, **keywords, **options)


def test_a_placeholder_that_its_processor_replaces_is_not_repeated():
    chat = CHAT[:1]
    assert loaded("gemma3").encode_chat(chat, image_tokens=[1]) == by_transformers(chat, "gemma3")
    with pytest.raises(InputError, match="other tokens in place of <start_of_image>"):
        loaded("gemma3").encode_chat(chat, image_tokens=[256])


def test_the_text_keeps_one_placeholder_and_a_training_row_cannot_hold_an_image(tmp_path, options):
    assert loaded("qwen3").render_chat(CHAT, **options).count(PAD) == 2
    with pytest.raises(DatasetError, match=r"content\[0\], which is not text"):
        job(tmp_path, [{"text": CHAT[:2]}], "qwen3", labels="assistant", **options)
