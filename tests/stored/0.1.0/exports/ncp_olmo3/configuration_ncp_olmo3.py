from transformers import PretrainedConfig


class NCPOlmo3Config(PretrainedConfig):
    model_type = "ncp_olmo3"
    attribute_map = {
        "num_hidden_layers": "num_layers",
        "num_key_value_heads": "num_query_groups",
        "intermediate_size": "ffn_hidden_size",
        "rms_norm_eps": "layernorm_epsilon",
    }
