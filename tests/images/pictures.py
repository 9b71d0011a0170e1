"""Pictures to test on, small models that read them, and `transformers` as the oracle."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image

from tests import checkpoints as ck
from tests.models import families

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOWER = {"hidden_size": 24, "intermediate_size": 38, "num_hidden_layers": 2}
TOWER |= {"num_attention_heads": 2, "image_size": 48, "patch_size": 8}
TILE_TOKENS = 9
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: "
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}assistant:"
)


def noise(width=90, height=60, seed=0):
    """Smooth, so that it survives being resized."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def claiming_size(width, height):
    """A small PNG, whose header says otherwise."""
    data = saved(noise())
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def asking(*images, question="What is this?"):
    """A conversation that we and `transformers` both take."""
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]


def _tokenizer(folder, **special):
    import transformers

    ck.write_tokenizer(folder)
    return transformers.PreTrainedTokenizerFast.from_pretrained(
        folder, extra_special_tokens=special
    )


def write_gemma3(folder):
    import transformers

    tokenizer = _tokenizer(
        folder,
        boi_token="<start_of_image>",
        eoi_token="<end_of_image>",
        image_token="<image_soft_token>",
    )
    text = families.CASES["gemma3"]["text_config"] | {"vocab_size": 350}
    families.write(
        folder,
        "gemma3",
        text_config=text,
        vision_config=TOWER,
        mm_tokens_per_image=TILE_TOKENS,
        image_token_index=tokenizer.image_token_id,
    )
    transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessorPil(size={"height": 48, "width": 48}),
        tokenizer,
        _TEMPLATE.replace("IMAGE", "<start_of_image>"),
        TILE_TOKENS,
    ).save_pretrained(folder)
    return folder


def write_idefics3(folder):
    import transformers

    tokenizer = _tokenizer(folder)
    places = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_tokens(["<global-img>", *places], special_tokens=True)
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 96}, max_image_size={"longest_edge": 48}
        ),
        tokenizer,
        TILE_TOKENS,
        _TEMPLATE.replace("IMAGE", "<image>"),
    )
    text = families.CASES["idefics3"]["text_config"] | {"vocab_size": 350}
    families.write(
        folder,
        "idefics3",
        text_config=text,
        vision_config=TOWER,
        image_token_id=processor.image_token_id,
    )
    processor.save_pretrained(folder)
    return folder


def oracle_inputs(folder, messages):
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    return processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


def oracle_answer(folder, messages, count):
    """The prompt's ids, the greedy tokens, and their logprobs."""
    inputs = oracle_inputs(folder, messages)
    model = ck.oracle(folder)
    output = model.generate(
        **inputs,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
        max_new_tokens=count,
        output_logits=True,
        return_dict_in_generate=True,
    )
    prompt = inputs["input_ids"][0].tolist()
    logprobs = [step[0].log_softmax(-1).max().item() for step in output.logits]
    return prompt, output.sequences[0, len(prompt) :].tolist(), logprobs
