//! Models of candle-transformers, as they are released.

use candle_core::{DType, Error, Result, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::{
    bert, gemma2, gemma3, llama, mamba, mistral, olmo2, phi3, qwen2, qwen3, rwkv_v5, smol::smollm3,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// Gives the logits that follow some tokens, which begin at a position. Position 0 starts a new sequence.
pub type Decoder = Box<dyn FnMut(&Tensor, usize) -> Result<Tensor>>;

/// The families that [`decoder`] knows. Each keeps some state from call to call.
pub const FAMILIES: [&str; 11] = [
    "llama", "qwen2", "qwen3", "smollm3", "gemma2", "gemma3", "mistral", "olmo2", "phi3", "mamba",
    "rwkv",
];

pub const VOCABULARY: usize = 1500;

/// `config` with `changes` made to its keys.
pub fn with(mut config: Value, changes: Value) -> Value {
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

/// A small model's `config.json`.
pub fn config(family: &str) -> Value {
    let shared = json!({
        "model_type": family, "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
        "max_position_embeddings": 512, "rms_norm_eps": 1e-5, "rope_theta": 1e4, "hidden_act": "silu",
        "attention_bias": false, "tie_word_embeddings": false, "use_sliding_window": false,
    });
    let own = match family {
        "qwen2" => {
            json!({"sliding_window": 512, "max_window_layers": 2, "tie_word_embeddings": true})
        }
        "qwen3" => json!({"max_window_layers": 2, "head_dim": 32}),
        "gemma2" | "gemma3" => json!({
            "hidden_activation": "silu", "query_pre_attn_scalar": 16, "num_key_value_heads": 1,
            "rope_local_base_freq": 1e4, "sliding_window": 64, "sliding_window_pattern": 2,
        }),
        "mamba" => json!({"d_model": 64, "n_layer": 2, "pad_vocab_size_multiple": 1}),
        "rwkv" => json!({
            "attention_hidden_size": 64, "num_attention_heads": 16, "head_size": 16,
            "layer_norm_epsilon": 1e-5, "rescale_every": 6,
        }),
        _ => json!({}),
    };
    with(shared, own)
}

fn parsed<T: DeserializeOwned>(config: &Value) -> Result<T> {
    serde_json::from_value(config.clone()).map_err(Error::wrap)
}

/// For a model that is given its state. `feed` takes that, some tokens and their position.
fn with_state<S: 'static>(
    fresh: impl Fn() -> Result<S> + 'static,
    feed: impl Fn(&mut S, &Tensor, usize) -> Result<Tensor> + 'static,
) -> Result<Decoder> {
    let mut state = fresh()?;
    Ok(Box::new(move |tokens, position| {
        if position == 0 {
            state = fresh()?;
        }
        feed(&mut state, tokens, position)
    }))
}

/// The recurrent families take one token at a time.
pub fn decoder(config: &Value, weights: VarBuilder<'_>) -> Result<Decoder> {
    macro_rules! owning_its_cache {
        ($model:expr) => {{
            let mut model = $model?;
            Ok(Box::new(move |tokens, position| {
                if position == 0 {
                    model.clear_kv_cache();
                }
                model.forward(tokens, position)
            }))
        }};
    }
    let (dtype, device) = (weights.dtype(), weights.device().clone());
    match config["model_type"].as_str().unwrap() {
        "qwen2" => owning_its_cache!(qwen2::ModelForCausalLM::new(&parsed(config)?, weights)),
        "qwen3" => owning_its_cache!(qwen3::ModelForCausalLM::new(&parsed(config)?, weights)),
        "smollm3" => owning_its_cache!(smollm3::ModelForCausalLM::new(&parsed(config)?, weights)),
        "gemma2" => owning_its_cache!(gemma2::Model::new(false, &parsed(config)?, weights)),
        "gemma3" => owning_its_cache!(gemma3::Model::new(false, &parsed(config)?, weights)),
        "mistral" => owning_its_cache!(mistral::Model::new(&parsed(config)?, weights)),
        "olmo2" => owning_its_cache!(olmo2::Model::new(&parsed(config)?, weights)),
        "phi3" => owning_its_cache!(phi3::Model::new(&parsed(config)?, weights)),
        "mamba" => {
            let config = parsed(config)?;
            let model = mamba::Model::new(&config, weights)?;
            with_state(
                move || mamba::State::new(1, &config, dtype, &device),
                move |state, token, _| model.forward(&token.squeeze(0)?, state),
            )
        }
        "rwkv" => {
            let config = parsed(config)?;
            let model = rwkv_v5::Model::new(&config, weights)?;
            with_state(
                move || rwkv_v5::State::new(1, &config, &device),
                move |state, token, _| model.forward(token, state),
            )
        }
        _ => {
            let config = parsed::<llama::LlamaConfig>(config)?.into_config(false);
            let empty = llama::Cache::new(true, dtype, &config, &device)?;
            let model = llama::Llama::load(weights, &config)?;
            with_state(
                move || Ok(empty.clone()),
                move |cache, tokens, position| model.forward(tokens, position, cache),
            )
        }
    }
}

/// The `count` likeliest tokens after `prompt`, one after another.
pub fn generate(decoder: &mut Decoder, prompt: &Tensor, count: usize) -> Result<Vec<u32>> {
    let (mut input, mut position, mut chosen) = (prompt.clone(), 0, Vec::new());
    for _ in 0..count {
        let token = decoder(&input, position)?.flatten_all()?.argmax(0)?;
        chosen.push(token.to_scalar()?);
        position += input.dim(1)?;
        input = token.reshape((1, 1))?;
    }
    Ok(chosen)
}

/// Sentence embeddings from a bert with the dimensions of all-MiniLM-L6-v2.
pub struct Embedder(bert::BertModel);

impl Embedder {
    pub fn new(weights: VarBuilder<'_>) -> Result<Self> {
        let config = bert::Config {
            vocab_size: VOCABULARY,
            hidden_size: 384,
            num_hidden_layers: 6,
            intermediate_size: 1536,
            ..Default::default()
        };
        bert::BertModel::load(weights, &config).map(Self)
    }

    pub fn embed(&self, tokens: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let hidden = self.0.forward(tokens, &tokens.zeros_like()?, Some(mask))?;
        let shares = mask.to_dtype(DType::F32)?.unsqueeze(2)?;
        hidden.broadcast_mul(&shares)?.sum(1)?.broadcast_div(&shares.sum(1)?)
    }
}
