"""Tiny checkpoints that read images, pictures for them, and Transformers' answers."""

import base64
import copy
import io
from typing import NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support import checkpoints
from tests.support.families import FAMILIES, QWEN_EXPERTS, SHAPE, VOCAB

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Like the published ones, it shows images only in a user's message.
TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif m.role == 'user' %}IMAGE{% endif %}"
    "{% endfor %}{% endif %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


class Kind(NamedTuple):
    """What the families of one maker have in common."""

    tokens: dict  # by the name that the processor knows each by
    config_ids: dict  # the keys of config.json that hold those tokens' ids
    in_template: str
    image_processor: str


QWEN = Kind(
    {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    },
    {
        f"{name}_token_id": f"{name}_token"
        for name in ("image", "video", "vision_start", "vision_end")
    },
    "<|vision_start|><|image_pad|><|vision_end|>",
    "Qwen2VLImageProcessorPil",
)
GEMMA_TOKENS = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
GEMMA3 = Kind(
    GEMMA_TOKENS,
    {f"{name}_index": name for name in GEMMA_TOKENS},
    "<boi>",
    "Gemma3ImageProcessorPil",
)
GEMMA4 = Kind(
    GEMMA_TOKENS, {f"{name}_id": name for name in GEMMA_TOKENS}, "<soft>", "Gemma4ImageProcessorPil"
)
IDEFICS = Kind(
    {"image_token": "<image>", "fake_token": "<fake_token_around_image>"},
    {"image_token_id": "image_token"},
    "<image>",
    "Idefics3ImageProcessorPil",
)


class Family(NamedTuple):
    model_type: str
    kind: Kind
    processor: str
    text: dict
    vision: dict
    image_processor: dict
    outer: dict = {}  # noqa: RUF012


def mrope(sections, **more):
    parameters = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    return {"rope_parameters": parameters | more}


def qwen(model_type, processor, text, **vision):
    shape = {
        "depth": 3,
        "hidden_size": 32,
        "intermediate_size": 20,
        "num_heads": 2,
        "patch_size": 4,
    }
    sizes = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 3000}}
    return Family(
        model_type, QWEN, processor, text, shape | {"out_hidden_size": 72} | vision, sizes
    )


def gemma4(model_type, text, vision):
    sizes = {"patch_size": 2, "max_soft_tokens": 70}
    text = FAMILIES[text][1] | {"use_bidirectional_attention": "vision"}
    return Family(model_type, GEMMA4, "Gemma4Processor", text, vision | {"patch_size": 2}, sizes)


def idefics(model_type, processor):
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    text = SHAPE | {"model_type": "llama", "pad_token_id": None}
    vision = SIGLIP | {"image_size": 16, "patch_size": 4}
    return Family(model_type, IDEFICS, processor, text, vision, sizes, {"scale_factor": 2})


SIGLIP = {
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
GEMMA4_TOWER = SIGLIP | {
    "num_key_value_heads": 1,
    "head_dim": 12,
    "position_embedding_size": 128,
    "standardize": True,
    "use_clipped_linears": True,
}
QWEN3_VL = SHAPE | {"head_dim": 20, "num_hidden_layers": 3} | mrope([4, 3, 3])
DEEPSTACK = {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
QWEN3_5_ROPE = mrope([2, 2, 2], partial_rotary_factor=0.5)
VISION_FAMILIES = {
    "qwen2.5-vl": qwen(
        "qwen2_5_vl",
        "Qwen2_5_VLProcessor",
        SHAPE | mrope([2, 1, 3]),
        window_size=16,
        fullatt_block_indexes=[1],
    ),
    "qwen3-vl": qwen("qwen3_vl", "Qwen3VLProcessor", QWEN3_VL, **DEEPSTACK),
    "qwen3-vl-moe": qwen("qwen3_vl_moe", "Qwen3VLProcessor", QWEN3_VL | QWEN_EXPERTS, **DEEPSTACK),
    "qwen3.5": qwen("qwen3_5", "Qwen3VLProcessor", FAMILIES["qwen3.5"][1] | QWEN3_5_ROPE),
    "qwen3.5-moe": qwen(
        "qwen3_5_moe", "Qwen3VLProcessor", FAMILIES["qwen3.5-moe"][1] | QWEN3_5_ROPE
    ),
    "gemma3": Family(
        "gemma3",
        GEMMA3,
        "Gemma3Processor",
        FAMILIES["gemma3"][1],
        SIGLIP | {"image_size": 48, "patch_size": 4},
        {"size": {"height": 48, "width": 48}},
        {"mm_tokens_per_image": 36},
    ),
    "gemma4": gemma4("gemma4", "gemma4-shared-kv", GEMMA4_TOWER),
    "gemma4-causal": gemma4("gemma4", "gemma4-shared-kv", GEMMA4_TOWER)._replace(
        text=FAMILIES["gemma4-shared-kv"][1]
    ),
    "gemma4-unified": gemma4(
        "gemma4_unified", "gemma4", {"mm_embed_dim": 16, "output_proj_dims": 16}
    ),
    "idefics3": idefics("idefics3", "Idefics3Processor"),
    "smolvlm": idefics("smolvlm", "Idefics3Processor"),
}


def save(folder, name, **text_values):
    family = VISION_FAMILIES[name]
    kind = family.kind
    checkpoints.save_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=kind.tokens)
    tokenizer.chat_template = TEMPLATE.replace("IMAGE", kind.in_template)
    tokenizer.save_pretrained(folder)
    assert len(tokenizer) <= VOCAB
    ids = {
        key: tokenizer.convert_tokens_to_ids(kind.tokens[token])
        for key, token in kind.config_ids.items()
    }

    wide = {"initializer_range": 0.2}  # with smaller weights, a missing feature would hardly show
    text = copy.deepcopy(family.text) | wide | text_values
    config = transformers.AutoConfig.for_model(
        family.model_type,
        text_config=text | {"bos_token_id": 1, "eos_token_id": checkpoints.EOS},
        vision_config=family.vision | wide,
        tie_word_embeddings=text.get("tie_word_embeddings", "gemma" in name),
        **ids | family.outer,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    checkpoints.perturb(model)
    for tensor in model.parameters():
        if not tensor.any():  # Gemma 3's projection starts so
            tensor.data.normal_(std=0.2)
    model.save_pretrained(folder)
    getattr(transformers, kind.image_processor)(**family.image_processor).save_pretrained(folder)
    return folder


def load_processor(folder, name):
    """Transformers' own, without its parts for audio and video, which need torchvision."""
    family = VISION_FAMILIES[name]

    class WithoutVideo(getattr(transformers, family.processor)):
        def check_argument_for_proper_class(self, *_):
            pass

        def validate_inputs(self, *_, **__):
            pass

    image_processor = getattr(transformers, family.kind.image_processor).from_pretrained(folder)
    arguments = {
        "Gemma3Processor": {"image_seq_length": 36},
        "Gemma4Processor": {"feature_extractor": None, "video_processor": None},
        "Idefics3Processor": {"image_seq_len": 4},
    }
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return WithoutVideo(
        image_processor=image_processor,
        tokenizer=tokenizer,
        chat_template=tokenizer.chat_template,
        **arguments.get(family.processor, {}),
    )


def merged_patches(inputs, kernel=3):
    """Gemma 4 Unified takes each square of Gemma 4's patches as one patch."""
    all_values = []
    all_positions = []
    for values, positions in zip(inputs["pixel_values"], inputs["image_position_ids"], strict=True):
        columns, rows = ((positions.max(0).values + 1) // kernel).tolist()
        grid = values[: rows * columns * kernel**2].view(rows, kernel, columns, kernel, 2, 2, 3)
        padding = 0, 0, 0, len(values) // kernel**2 - rows * columns
        merged = grid.permute(0, 2, 1, 4, 3, 5, 6).reshape(rows * columns, -1)
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
        all_values.append(torch.nn.functional.pad(merged, padding))
        all_positions.append(torch.nn.functional.pad(places, padding, value=-1))
    return {
        "pixel_values": torch.stack(all_values),
        "image_position_ids": torch.stack(all_positions),
    }


class Oracle:
    def __init__(self, model, processor):
        self.processor = processor
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            model, dtype=torch.float32, experts_implementation="eager"
        )

    def inputs(self, messages, **kwargs):
        """The images of `messages` are Pillow's, in parts of the type image."""
        parts = [part for each in messages for part in each["content"] if isinstance(part, dict)]
        images = [part["image"] for part in parts if part["type"] == "image"]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = self.processor(
            text=[text],
            images=[images],
            add_special_tokens=False,
            padding=False,
            return_tensors="pt",
            **kwargs,
        )
        if self.model.config.model_type == "gemma4_unified":
            inputs.update(merged_patches(inputs))
        return dict(inputs)

    def logprobs(self, inputs, output):
        """Return those after each token of the prompt and of the output."""
        inputs = dict(inputs)
        more = torch.tensor([output], dtype=torch.int64)
        inputs["input_ids"] = torch.cat([inputs["input_ids"], more], dim=1)
        del inputs["attention_mask"]
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.cat([inputs[name], torch.zeros_like(more)], dim=1)
        with torch.no_grad():
            return self.model(**inputs, use_cache=False).logits[0].log_softmax(-1)


def picture(seed, size=(70, 45)):
    """Smooth blotches of colour, which differ by the seed."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def file_of(image, file_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else file_of(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def user(*parts):
    """A message whose parts are texts and Pillow's images, as Transformers and `LLM` take it."""
    content = [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image", "image": each}
        for each in parts
    ]
    return {"role": "user", "content": content}


def image_part(image, **fields):
    url = image if isinstance(image, str) else data_url(image)
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def question(*images, text="What is this?"):
    """The messages of an OpenAI chat. An image is Pillow's, a file's bytes or a URL."""
    return [{"role": "user", "content": [*map(image_part, images), {"type": "text", "text": text}]}]
