//! A Llama-style decoder that can be captured: its KV cache has a fixed size, and its position is a tensor.
#![allow(dead_code, reason = "the example, the tests and the benchmark each use some of this")]

use std::collections::HashMap;
use std::path::Path;

use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{D, DType, Device, Error, Module, Result, Tensor, bail};
use candle_nn::ops::{rms_norm, softmax_last_dim};
use candle_nn::rotary_emb::rope;
use serde::Deserialize;

/// The fields of a Hugging Face `config.json` that matter here.
#[derive(Clone, Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rms_norm_eps: f32,
    rope_theta: Option<f32>,
    #[serde(alias = "rope_scaling")]
    rope_parameters: Option<Rope>,
    #[serde(default)]
    tie_word_embeddings: bool,
}

#[derive(Clone, Deserialize)]
struct Rope {
    #[serde(alias = "type")]
    rope_type: String,
    rope_theta: Option<f32>,
}

impl Config {
    pub fn new(layers: usize, width: usize) -> Self {
        Self {
            vocab_size: 8192,
            hidden_size: width,
            intermediate_size: (width * 8 / 3).next_multiple_of(256),
            num_hidden_layers: layers,
            num_attention_heads: width / 64,
            num_key_value_heads: Some(width.div_ceil(256)),
            head_dim: None,
            rms_norm_eps: 1e-5,
            rope_theta: None,
            rope_parameters: None,
            tie_word_embeddings: false,
        }
    }

    /// The heads for queries, the heads for keys and values, and the size of each.
    fn heads(&self) -> (usize, usize, usize) {
        let heads = self.num_attention_heads;
        (
            heads,
            self.num_key_value_heads.unwrap_or(heads),
            self.head_dim.unwrap_or(self.hidden_size / heads.max(1)),
        )
    }
}

/// How the weights of the linear layers are held.
#[derive(Clone, Copy)]
pub enum Precision {
    Dense(DType),
    /// 8 bits, with `f32` activations.
    Quantized,
}

pub struct Llama {
    pub config: Config,
    embedding: Tensor,
    layers: Vec<Layer>,
    norm: Tensor,
    head: QMatMul,
    /// The rotary tables, and the numbers, of the positions that a cache has room for.
    cos: Tensor,
    sin: Tensor,
    slots: Tensor,
}

struct Layer {
    norms: [Tensor; 2],
    attention: [QMatMul; 4],
    mlp: [QMatMul; 3],
}

/// All that changes while a batch is generated. It is changed in place, so a graph can do it.
pub struct State {
    /// The latest token of each sequence.
    pub tokens: Tensor,
    /// That token's position.
    position: Tensor,
    cache: Vec<[Tensor; 2]>,
}

impl Llama {
    /// `capacity` is the most tokens that a sequence can have.
    pub fn random(
        config: Config,
        precision: Precision,
        capacity: usize,
        device: &Device,
    ) -> Result<Self> {
        Self::new(config, precision, capacity, device, |_, shape| match *shape {
            [_, inputs] => Tensor::randn(0f32, (inputs as f32).powf(-0.5), shape, device),
            _ => Tensor::ones(shape, DType::F32, device),
        })
    }

    /// From a folder with `config.json` and one or more `.safetensors` files.
    pub fn load(
        folder: &Path,
        precision: Precision,
        capacity: usize,
        device: &Device,
    ) -> Result<Self> {
        let path = folder.join("config.json");
        let text = std::fs::read(&path).map_err(|error| Error::from(error).with_path(&path))?;
        let config =
            serde_json::from_slice(&text).map_err(|error| Error::wrap(error).with_path(&path))?;
        let mut weights = HashMap::new();
        for entry in folder.read_dir()? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "safetensors") {
                weights.extend(
                    candle_core::safetensors::load(&path, &Device::Cpu)
                        .map_err(|error| error.with_path(path))?,
                );
            }
        }
        if let Some(name) = weights.keys().find(|name| name.ends_with(".bias")) {
            bail!("{} has {name}, and this model has no biases", folder.display());
        }
        Self::new(config, precision, capacity, device, |name, shape| match weights.get(name) {
            Some(weight) if weight.dims() == shape => weight.to_device(device),
            Some(weight) => {
                bail!("{name} is {:?}, but config.json makes it {shape:?}", weight.dims())
            }
            None => bail!("no .safetensors file in {} has {name}", folder.display()),
        })
    }

    fn new(
        config: Config,
        precision: Precision,
        capacity: usize,
        device: &Device,
        weight: impl Fn(&str, &[usize]) -> Result<Tensor>,
    ) -> Result<Self> {
        let dtype = if let Precision::Dense(dtype) = precision { dtype } else { DType::F32 };
        let dense =
            |name: &str, shape: &[usize]| weight(&format!("{name}.weight"), shape)?.to_dtype(dtype);
        let linear = |name: &str, outputs, inputs| match precision {
            Precision::Dense(_) => dense(name, &[outputs, inputs]).map(QMatMul::Tensor),
            Precision::Quantized => QMatMul::from_qtensor(QTensor::quantize(
                &dense(name, &[outputs, inputs])?,
                GgmlDType::Q8_0,
            )?),
        };
        let Config { vocab_size, hidden_size: width, intermediate_size: hidden, .. } = config;
        let (heads, kv_heads, size) = config.heads();
        let layer = |index| {
            let name = |part: &str| format!("model.layers.{index}.{part}");
            Ok(Layer {
                norms: [
                    dense(&name("input_layernorm"), &[width])?,
                    dense(&name("post_attention_layernorm"), &[width])?,
                ],
                attention: [
                    linear(&name("self_attn.q_proj"), heads * size, width)?,
                    linear(&name("self_attn.k_proj"), kv_heads * size, width)?,
                    linear(&name("self_attn.v_proj"), kv_heads * size, width)?,
                    linear(&name("self_attn.o_proj"), width, heads * size)?,
                ],
                mlp: [
                    linear(&name("mlp.gate_proj"), hidden, width)?,
                    linear(&name("mlp.up_proj"), hidden, width)?,
                    linear(&name("mlp.down_proj"), width, hidden)?,
                ],
            })
        };

        let theta = match &config.rope_parameters {
            Some(rope) if rope.rope_type != "default" => {
                bail!("the rotary scaling {:?} is not supported", rope.rope_type)
            }
            rope => rope
                .as_ref()
                .and_then(|rope| rope.rope_theta)
                .or(config.rope_theta)
                .unwrap_or(10_000.0),
        };
        let rates: Vec<_> =
            (0..size / 2).map(|pair| theta.powf(-2.0 * pair as f32 / size as f32)).collect();
        let slots = Tensor::arange(0, capacity as u32, device)?;
        let angles = slots
            .to_dtype(DType::F32)?
            .unsqueeze(1)?
            .broadcast_mul(&Tensor::new(rates, device)?)?;
        Ok(Self {
            embedding: dense("model.embed_tokens", &[vocab_size, width])?,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            norm: dense("model.norm", &[width])?,
            head: linear(
                if config.tie_word_embeddings { "model.embed_tokens" } else { "lm_head" },
                vocab_size,
                width,
            )?,
            cos: angles.cos()?.to_dtype(dtype)?,
            sin: angles.sin()?.to_dtype(dtype)?,
            slots,
            config,
        })
    }

    pub fn new_state(&self, batch: usize) -> Result<State> {
        let ((_, kv_heads, size), device) = (self.config.heads(), self.slots.device());
        let empty = || {
            Tensor::zeros((batch, kv_heads, self.slots.dim(0)?, size), self.norm.dtype(), device)
        };
        Ok(State {
            tokens: Tensor::zeros((batch, 1), DType::U32, device)?,
            position: Tensor::zeros(1, DType::U32, device)?,
            cache: self.layers.iter().map(|_| Ok([empty()?, empty()?])).collect::<Result<_>>()?,
        })
    }

    /// Starts each sequence anew from its row of `prompts`, and chooses its next token.
    pub fn prefill(&self, state: &State, prompts: &Tensor) -> Result<Tensor> {
        let len = prompts.dim(1)?;
        let logits = self.forward(state, prompts, &self.slots.narrow(0, 0, len)?)?;
        state.advance(&logits, &Tensor::new(&[len as u32], prompts.device())?).map(|()| logits)
    }

    /// Generates one more token for each sequence, and returns its logits. Nothing here depends on a value
    /// that the host has, so one graph serves every step.
    pub fn step(&self, state: &State) -> Result<Tensor> {
        let logits = self.forward(state, &state.tokens, &state.position)?;
        state.advance(&logits, &(&state.position + 1.0)?).map(|()| logits)
    }

    /// The logits that follow the last of each row of `tokens`.
    fn forward(&self, state: &State, tokens: &Tensor, positions: &Tensor) -> Result<Tensor> {
        let ((batch, len), (heads, kv_heads, size)) = (tokens.dims2()?, self.config.heads());
        let (epsilon, capacity) = (self.config.rms_norm_eps, self.slots.dim(0)?);
        let (cos, sin) =
            (self.cos.index_select(positions, 0)?, self.sin.index_select(positions, 0)?);
        let places = positions
            .reshape((1, 1, len, 1))?
            .broadcast_as((batch, kv_heads, len, size))?
            .contiguous()?;
        // Each token sees the slots up to its own. The others hold zeros, or an earlier run's values.
        let hidden = self.slots.unsqueeze(0)?.broadcast_gt(&positions.unsqueeze(1)?)?;
        let mask = (hidden.to_dtype(DType::F32)? * -30_000.0)?.to_dtype(self.norm.dtype())?;
        let mask = mask
            .broadcast_as((batch * heads, len, capacity))?
            .reshape((batch, kv_heads, (), capacity))?
            .contiguous()?;

        let mut x = self.embedding.index_select(&tokens.flatten_all()?, 0)?;
        for (Layer { norms, attention: [q, k, v, o], mlp: [gate, up, down] }, [keys, values]) in
            self.layers.iter().zip(&state.cache)
        {
            let normed = rms_norm(&x, &norms[0], epsilon)?;
            let split = |linear: &QMatMul| {
                linear
                    .forward(&normed)?
                    .reshape((batch, len, (), size))?
                    .transpose(1, 2)?
                    .contiguous()
            };
            keys.scatter_set(&places, &rope(&split(k)?, &cos, &sin)?, 2)?;
            values.scatter_set(&places, &split(v)?, 2)?;
            // The query heads that share a key head become rows of one product.
            let queries = rope(&split(q)?, &cos, &sin)?.reshape((batch, kv_heads, (), size))?;
            let scores = ((queries.matmul(&keys.t()?)? / (size as f64).sqrt())? + &mask)?;
            let mixed =
                softmax_last_dim(&scores)?.matmul(values)?.reshape((batch, heads, len, size))?;
            x = (x + o.forward(&mixed.transpose(1, 2)?.reshape((batch * len, ()))?)?)?;

            let normed = rms_norm(&x, &norms[1], epsilon)?;
            x = (x + down.forward(&(gate.forward(&normed)?.silu()? * up.forward(&normed)?)?)?)?;
        }
        let last = x.reshape((batch, len, ()))?.narrow(1, len - 1, 1)?.squeeze(1)?.contiguous()?;
        self.head.forward(&rms_norm(&last, &self.norm, epsilon)?)?.to_dtype(DType::F32)
    }
}

impl State {
    fn advance(&self, logits: &Tensor, position: &Tensor) -> Result<()> {
        self.tokens.slice_set(&logits.argmax_keepdim(D::Minus1)?, 0, 0)?;
        self.position.slice_set(position, 0, 0)
    }
}

/// `batch` rows of `prompt`, each shifted to other tokens than the one before.
pub fn prompts(model: &Llama, prompt: &[u32], batch: usize) -> Result<Tensor> {
    let vocabulary = model.config.vocab_size as u32;
    let rows = (0..batch as u32)
        .flat_map(|row| prompt.iter().map(move |token| (token + row) % vocabulary));
    Tensor::from_iter(rows, model.slots.device())?.reshape((batch, prompt.len()))
}
