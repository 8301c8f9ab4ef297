import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollgym.policies.tokenizer import Tokenizer


def random_model(kind="llama", seed=0, **changes):
    """Its weights are large enough that every token of the context moves the logits."""
    tokenizer = Tokenizer.load("bytes")
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 4096,
        "initializer_range": 0.3,
    }
    ids = {
        "vocab_size": tokenizer.size,
        "eos_token_id": tokenizer.eos_id,
        "bos_token_id": None,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | ids | changes)).eval()


def save_tiny_model(folder, seed=0):
    random_model(seed=seed).save_pretrained(folder)
    Tokenizer.load("bytes").source.save_pretrained(folder)
    return str(folder)


def save_head(folder, tokenizer, kind, labels=2, **changes):
    """A random Llama whose head is `kind`, such as SequenceClassification, with a transformers tokenizer."""
    import transformers

    config = random_model(vocab_size=len(tokenizer), num_labels=labels, **changes).config
    getattr(transformers, f"AutoModelFor{kind}").from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
