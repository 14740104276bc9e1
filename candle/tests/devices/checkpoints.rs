//! The decoder loads checkpoints as they are published, and gives what candle-transformers gives.

use std::collections::HashMap;
use std::path::Path;

use candle_core::{DType, Device, Error, Result, Tensor, safetensors};
use candle_nn::VarBuilder;
use graphpool_candle::llama::{Config, Engine, EngineOptions, Finish, Model, Request, Tokenizer};
use serde_json::{Value, json};

use crate::common::stock::{self, Decoder, VOCABULARY, config, with};
use crate::common::weights::Weights;
use crate::common::{assert_close, assert_refused, row, tokens, values};
use crate::hub;

crate::tests![
    each_family_gives_the_stock_logits,
    the_real_smollm2_gives_the_stock_logits_and_text,
    an_unsupported_config_names_its_key,
    a_config_is_read_as_editors_save_it,
    a_broken_checkpoint_names_its_file_or_tensor,
];

/// Saves a model's `config`, and its `weights` in that many `shards`.
fn publish(folder: &Path, config: &Value, weights: &Weights, shards: usize) -> Result<()> {
    std::fs::write(folder.join("config.json"), config.to_string())?;
    if shards == 1 {
        return safetensors::save(&weights.given(), folder.join("model.safetensors"));
    }
    let (mut files, mut index) = (HashMap::<_, HashMap<_, _>>::new(), HashMap::new());
    for (number, (name, tensor)) in weights.given().into_iter().enumerate() {
        let file = format!("model-{:05}-of-{shards:05}.safetensors", 1 + number % shards);
        index.insert(name.clone(), file.clone());
        files.entry(file).or_default().insert(name, tensor);
    }
    std::fs::write(
        folder.join("model.safetensors.index.json"),
        json!({"weight_map": index}).to_string(),
    )?;
    files.iter().try_for_each(|(file, tensors)| safetensors::save(tensors, folder.join(file)))
}

/// Gives both models `prompt` tokens of `text` at once, and then the rest one by one.
fn compare(ours: &Model, stock: &mut Decoder, text: &[u32], prompt: usize) -> Result<()> {
    let (mut cache, mut position) = (ours.new_cache(1)?, 0);
    for piece in [&text[..prompt]].into_iter().chain(text[prompt..].chunks(1)) {
        let input = row(piece, ours.device())?;
        let places = cache.advance(&[(0, piece.len())], piece.len())?;
        let logits = ours.forward(&input, &places, &cache)?;
        assert_close(&values(&logits)?, &values(&stock(&input, position)?)?, 2e-4);
        position += piece.len();
    }
    Ok(())
}

fn each_family_gives_the_stock_logits(device: &Device) -> Result<()> {
    // Its pairs are slowed wholly, partly and not at all.
    let scaling = json!({
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 100,
    });
    for (config, shards) in [
        (with(config("llama"), json!({"num_key_value_heads": 4})), 1),
        (with(config("llama"), json!({"rope_scaling": scaling, "tie_word_embeddings": true})), 3),
        (config("qwen2"), 1),
        (config("qwen3"), 2),
        (with(config("qwen3"), json!({"attention_bias": true, "tie_word_embeddings": true})), 1),
    ] {
        let (folder, weights) = (tempfile::tempdir()?, Weights::default());
        let mut stock = stock::decoder(&config, weights.builder(DType::F32, device))?;
        publish(folder.path(), &config, &weights, shards)?;
        let ours = Model::open(folder.path(), DType::F32, device)?;
        // This crosses a page, and the span doubles.
        compare(&ours, &mut stock, &tokens(1, 136, VOCABULARY), 120)?;
    }
    Ok(())
}

fn the_real_smollm2_gives_the_stock_logits_and_text(device: &Device) -> Result<()> {
    let name = std::env::var("SMOLLM2").unwrap_or(hub::DEFAULT_MODEL.into());
    let folder = hub::folder_of(&name)?;
    let (ours, tokenizer) = (Model::open(&folder, DType::F32, device)?, Tokenizer::open(&folder)?);
    let config =
        serde_json::from_slice(&std::fs::read(folder.join("config.json"))?).map_err(Error::wrap)?;
    let weights = safetensors::load(folder.join("model.safetensors"), device)?;
    let mut stock = stock::decoder(&config, VarBuilder::from_tensors(weights, DType::F32, device))?;

    let prompt = tokenizer.encode_chat("What is the capital of France?")?;
    assert_eq!((prompt.len(), &prompt[..3]), (37, &[1, 9690, 198][..]));
    compare(&ours, &mut stock, &prompt, prompt.len() - 2)?;

    let mut engine = Engine::new(ours, EngineOptions::default())?;
    engine.submit(Request::new(prompt.clone(), 20))?;
    let (mut stream, mut text, mut events) = (tokenizer.stream(), String::new(), Vec::new());
    while !engine.is_idle() {
        events.extend(engine.step()?);
    }
    for event in &events {
        text += &stream.push(event.token)?;
    }
    let chosen: Vec<_> = events.iter().map(|event| event.token).collect();
    assert_eq!(chosen, stock::generate(&mut stock, &row(&prompt, device)?, chosen.len())?);
    assert_eq!(text, "The capital of France is Paris.");
    assert_eq!(events.last().unwrap().finish, Some(Finish::Stop));
    Ok(())
}

fn an_unsupported_config_names_its_key(_: &Device) -> Result<()> {
    for (change, key) in [
        (json!({"model_type": "gpt2"}), "model_type"),
        (json!({"hidden_act": "gelu"}), "hidden_act"),
        (json!({"rope_scaling": {"type": "yarn", "factor": 4.0}}), "rope_scaling.rope_type"),
        (
            json!({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}),
            "rope_scaling.low_freq_factor",
        ),
        (json!({"rope_parameters": {"rope_type": "dynamic"}}), "rope_parameters.rope_type"),
        (json!({"rope_theta": -1}), "rope_theta"),
        (json!({"use_sliding_window": true}), "use_sliding_window"),
        (json!({"layer_types": ["full_attention", "sliding_attention"]}), "layer_types"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (json!({"quantization_config": {"bits": 4}}), "quantization_config"),
        (json!({"num_key_value_heads": 3}), "num_key_value_heads"),
        (json!({"num_attention_heads": 0}), "num_attention_heads"),
        (json!({"head_dim": 1u64 << 31}), "head_dim"),
        (json!({"hidden_size": "wide"}), "hidden_size"),
        (json!({"eos_token_id": "end"}), "eos_token_id"),
    ] {
        assert_refused(Config::from_json(&with(config("llama"), change).to_string()), key);
    }
    assert_refused(Config::from_json(r#"{"model_type": "llama"}"#), "vocab_size");
    Ok(())
}

fn a_config_is_read_as_editors_save_it(_: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let clean = format!("{:#}", with(config("llama"), json!({"eos_token_id": 2, "_name": "café"})));
    let marked = format!("\u{feff}{}\r\n", clean.replace('\n', "\r\n"));
    let wide: Vec<_> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let open = |bytes: &[u8]| {
        std::fs::write(folder.path().join("config.json"), bytes)?;
        Config::open(folder.path()).map(|config| format!("{config:?}"))
    };
    assert_eq!(open(marked.as_bytes())?, open(clean.as_bytes())?);
    assert_eq!(open(&wide)?, open(clean.as_bytes())?);
    assert_refused(open(b"{\"_name\": \"caf\xe9\"}"), "not UTF-8");
    assert_refused(open(&clean.as_bytes()[..40]), "config.json");

    open(clean.as_bytes())?;
    std::fs::write(folder.path().join("generation_config.json"), r#"{"eos_token_id": [7, 8]}"#)?;
    assert_eq!(Config::open(folder.path())?.stop_tokens(), [2, 7, 8]);
    Ok(())
}

fn a_broken_checkpoint_names_its_file_or_tensor(device: &Device) -> Result<()> {
    let (folder, weights) = (tempfile::tempdir()?, Weights::default());
    let open = || Model::open(folder.path(), DType::F32, device);
    assert_refused(open(), "config.json");
    drop(stock::decoder(&config("llama"), weights.builder(DType::F32, device))?);
    for (change, words) in [
        (json!({"num_hidden_layers": 3}), "model.layers.2"),
        (json!({"intermediate_size": 7}), "gate_proj"),
        (json!({"max_position_embeddings": 1u64 << 31}), "max_position_embeddings"),
    ] {
        publish(folder.path(), &with(config("llama"), change), &weights, 1)?;
        assert_refused(open(), words);
    }
    // A layer that the config does not mention would be left out in silence.
    publish(folder.path(), &with(config("llama"), json!({"num_hidden_layers": 1})), &weights, 1)?;
    assert_refused(open(), "model.layers.1");

    let file = folder.path().join("model.safetensors");
    let bias = "model.layers.0.self_attn.q_proj.bias";
    let mut biased = weights.given();
    biased.insert(bias.into(), Tensor::ones(64, DType::F32, device)?);
    publish(folder.path(), &config("llama"), &weights, 1)?;
    safetensors::save(&biased, &file)?;
    assert_refused(open(), bias);

    std::fs::write(&file, "version https://git-lfs.github.com/spec/v1\n")?;
    assert_refused(open(), "model.safetensors");
    assert_refused(Tokenizer::open(folder.path()), "tokenizer.json");
    Ok(())
}
