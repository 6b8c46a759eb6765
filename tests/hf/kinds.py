"""A tiny random model of each kind that transformers has, with inputs for it."""

import torch
import transformers as T

from tests.hf.tiny import VOCABULARY

IMAGE_TOKEN = VOCABULARY - 1
_LAYERS = {"hidden_size": 48, "intermediate_size": 100, "num_hidden_layers": 1, "num_attention_heads": 2}
_TEXT = _LAYERS | {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LLAMA = _TEXT | {"model_type": "llama", "num_key_value_heads": 2}
_VISION = _LAYERS | {"image_size": 8, "patch_size": 4}
_SEQ2SEQ = {"vocab_size": VOCABULARY, "d_model": 48, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SEQ2SEQ |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 100}.items()
} | {"decoder_start_token_id": 1}


def floats(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1))


def text(images=0):
    """A padded batch, with this many of an image's tokens in each row."""
    ids = torch.randint(3, IMAGE_TOKEN - 4, (2, 9), generator=torch.Generator().manual_seed(1))
    ids[:, 3 : 3 + images] = IMAGE_TOKEN
    mask = (torch.arange(9) >= torch.tensor([[0], [2]])).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def _qwen2_vl():
    rope = {"rope_type": "default", "mrope_section": [4, 4, 4], "rope_theta": 1e4}
    config = T.Qwen2VLConfig(
        text_config=_TEXT | {"num_key_value_heads": 2, "rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 48, "hidden_size": 48, "num_heads": 2, "patch_size": 2},
        image_token_id=IMAGE_TOKEN,
        vision_start_token_id=IMAGE_TOKEN - 1,
    )
    inputs = text(4) | {"pixel_values": floats(32, 24), "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
    inputs["input_ids"][:, 2] = config.vision_start_token_id
    inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE_TOKEN).long()
    return T.Qwen2VLForConditionalGeneration(config), inputs


KINDS = {
    "bert": lambda: (T.BertModel(T.BertConfig(**_TEXT)), text()),
    "masked": lambda: (T.BertForMaskedLM(T.BertConfig(**_TEXT)), text()),
    "classifier": lambda: (
        T.LlamaForSequenceClassification(T.AutoConfig.for_model(**_LLAMA, tie_word_embeddings=True)),
        text(),
    ),
    "vit": lambda: (
        T.ViTForImageClassification(T.ViTConfig(**_VISION)),
        {"pixel_values": floats(2, 3, 8, 8)},
    ),
    "clip": lambda: (
        T.CLIPModel(T.CLIPConfig(text_config=_TEXT, vision_config=_VISION, projection_dim=16)),
        text() | {"pixel_values": floats(3, 3, 8, 8)},
    ),
    "wav2vec2": lambda: (
        T.Wav2Vec2ForCTC(
            T.Wav2Vec2Config(
                **_TEXT, conv_dim=(8, 8), conv_stride=(5, 2), conv_kernel=(10, 3), num_conv_pos_embeddings=4
            )
        ),
        {"input_values": floats(2, 400)},
    ),
    # Its config does not say what it takes.
    "time series": lambda: (
        T.PatchTSTForPrediction(
            T.PatchTSTConfig(
                context_length=16, patch_length=4, patch_stride=4, d_model=48, num_hidden_layers=1
            )
        ),
        {"past_values": floats(2, 16, 1)},
    ),
    "t5": lambda: (
        T.T5ForConditionalGeneration(
            T.T5Config(
                vocab_size=VOCABULARY,
                d_model=48,
                d_kv=16,
                d_ff=100,
                num_layers=2,
                num_heads=2,
                decoder_start_token_id=0,
            )
        ),
        text(),
    ),
    "bart": lambda: (
        T.BartForConditionalGeneration(T.BartConfig(**_SEQ2SEQ, max_position_embeddings=32)),
        text(),
    ),
    "whisper": lambda: (
        T.WhisperForConditionalGeneration(
            T.WhisperConfig(
                **_SEQ2SEQ,
                num_mel_bins=8,
                max_source_positions=10,
                max_target_positions=32,
                begin_suppress_tokens=None,
            )
        ),
        {"input_features": floats(2, 8, 20)},
    ),
    "llava": lambda: (
        T.LlavaForConditionalGeneration(
            T.LlavaConfig(
                vision_config=_VISION,
                text_config=dict(_LLAMA),
                image_token_index=IMAGE_TOKEN,
                vision_feature_layer=-1,
            )
        ),
        text(4) | {"pixel_values": floats(2, 3, 8, 8)},
    ),
    # Its `generate` calls that of the language model inside it.
    "blip2": lambda: (
        T.Blip2ForConditionalGeneration(
            T.Blip2Config(
                vision_config=_VISION,
                qformer_config=_TEXT | {"encoder_hidden_size": 48},
                text_config=dict(_LLAMA),
                num_query_tokens=4,
                image_token_index=IMAGE_TOKEN,
            )
        ),
        text(4) | {"pixel_values": floats(2, 3, 8, 8)},
    ),
    # Its `generate` computes with a weight itself.
    "instructblip": lambda: (
        T.InstructBlipForConditionalGeneration(
            T.InstructBlipConfig(
                vision_config=_VISION,
                qformer_config=_TEXT | {"encoder_hidden_size": 48},
                text_config=dict(_LLAMA),
                num_query_tokens=4,
                image_token_index=IMAGE_TOKEN,
            )
        ),
        text(4) | {"pixel_values": floats(2, 3, 8, 8), "qformer_input_ids": text()["input_ids"][:, 5:]},
    ),
    "qwen2_vl": _qwen2_vl,
}


def save_kind(folder, kind):
    """Saves a model, and returns what plain transformers loads from the folder, and inputs for it."""
    torch.manual_seed(0)
    model, inputs = KINDS[kind]()
    with torch.no_grad():  # biases of zero and norms of one would hide mistakes
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder), inputs


def save_llava(folder, tokenizer, chat_template):
    """With a processor, which is returned too. The tokenizer's last token must be `<image>`."""
    model, _ = save_kind(folder, "llava")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.config.image_token_index = len(tokenizer) - 1
    model.save_pretrained(folder)
    processor = T.LlavaProcessor(
        T.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8),
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=chat_template,
    )
    processor.save_pretrained(folder)
    return model, processor
