//! The decoder itself. Nothing in its forward pass depends on a value that the host has.

use std::fmt;
use std::path::Path;

use candle_core::{DType, Device, Module, Result, Tensor, bail};
use candle_nn::ops::softmax_last_dim;
use candle_nn::{Linear, RmsNorm, VarBuilder, linear_b, rms_norm};

use super::Config;
use super::weights::Weights;
use crate::{Angles, CacheShape, CacheStep, KvCache, Rotary};

/// A model's weights. Its clones share them.
#[derive(Clone)]
pub struct Model {
    config: Config,
    embedding: Tensor,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
    rotary: Rotary,
}

#[derive(Clone)]
struct Layer {
    attention_norm: RmsNorm,
    attention: Attention,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

#[derive(Clone)]
struct Attention {
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    /// For queries, and for keys.
    head_norms: Option<[RmsNorm; 2]>,
}

/// What all the layers of one forward pass share.
struct Pass<'a> {
    config: &'a Config,
    cache: &'a CacheStep<'a>,
    angles: Angles,
    /// In the shape of the scores.
    mask: Tensor,
}

impl Model {
    /// Loads a folder that has `config.json`, and `model.safetensors` or its shards. It computes in `dtype`.
    pub fn open(folder: impl AsRef<Path>, dtype: DType, device: &Device) -> Result<Self> {
        let (folder, config) = (folder.as_ref(), Config::open(&folder)?);
        let weights = Weights::read(folder)?;
        let builder = VarBuilder::from_backend(Box::new(&weights), dtype, device.clone());
        let model = Self::new(config, &builder).map_err(|error| error.with_path(folder))?;
        weights.expect_all_taken().map(|()| model).map_err(|error| error.with_path(folder))
    }

    /// From `weights` that have the names of a published checkpoint.
    pub fn new(config: Config, weights: &VarBuilder<'_>) -> Result<Self> {
        let (dtype, device) = (weights.dtype(), weights.device());
        if !matches!(dtype, DType::F32 | DType::F16 | DType::BF16)
            || (device.is_cpu() && dtype == DType::BF16)
        {
            bail!(
                "a model cannot compute in {dtype:?} on {device:?}; use f32, f16, or on a GPU bf16"
            );
        }
        let shape = (config.vocabulary, config.width);
        let embedding = weights.get(shape, "model.embed_tokens.weight")?;
        let head = match config.has_tied_embeddings {
            true => embedding.clone(),
            false => weights.get(shape, "lm_head.weight")?,
        };
        let layer = |index| Layer::new(&config, &weights.pp(format!("model.layers.{index}")));
        Ok(Self {
            embedding,
            layers: (0..config.layers).map(layer).collect::<Result<_>>()?,
            norm: rms_norm(config.width, config.epsilon, weights.pp("model.norm"))?,
            head: Linear::new(head, None),
            rotary: Rotary::new(&config.frequencies, config.max_len, dtype, device)
                .map_err(|error| error.context("`max_position_embeddings` is too large"))?,
            config,
        })
    }

    /// Its dimensions.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Where its weights are.
    pub fn device(&self) -> &Device {
        self.embedding.device()
    }

    /// An empty cache for `rows` sequences, each as long as the model allows.
    pub fn new_cache(&self, rows: usize) -> Result<KvCache> {
        KvCache::new(self.cache_shape(rows), self.embedding.dtype(), self.device())
    }

    fn cache_shape(&self, rows: usize) -> CacheShape {
        let Config { layers, key_heads: heads, head_size, max_len, .. } = self.config;
        CacheShape { layers, heads, head_size, rows, max_len }
    }

    /// Adds `tokens` of the shape (batch, width) to `cache`, at the `places` that [`KvCache::advance`] has given.
    /// Returns the logits for each row's next token, as `f32` in the shape (batch, vocabulary). This can be captured.
    pub fn forward(&self, tokens: &Tensor, places: &Tensor, cache: &KvCache) -> Result<Tensor> {
        let ((batch, width), config) = (tokens.dims2()?, &self.config);
        if cache.shape().max_len > self.rotary.max_len() {
            bail!(
                "the cache has room for more than the model's {} positions",
                self.rotary.max_len()
            );
        }
        let cache = cache.step(places, width)?;
        let mask = cache.mask()?;
        let mask = mask.broadcast_as((batch, config.heads, width, mask.dim(3)?))?;
        let pass = Pass {
            config,
            angles: self.rotary.at(cache.positions())?,
            mask: mask.contiguous()?.reshape((batch, config.key_heads, (), mask.dim(3)?))?,
            cache: &cache,
        };

        let mut hidden =
            self.embedding.index_select(&tokens.flatten_all()?, 0)?.reshape((batch, width, ()))?;
        for (index, layer) in self.layers.iter().enumerate() {
            hidden = layer.forward(&hidden, index, &pass)?;
        }
        let last = cache.last_tokens(&hidden)?;
        self.head.forward(&self.norm.forward(&last)?)?.to_dtype(DType::F32)
    }
}

impl Layer {
    fn new(config: &Config, weights: &VarBuilder<'_>) -> Result<Self> {
        let Config { width, hidden, epsilon, .. } = *config;
        let linear =
            |inputs, outputs, name| linear_b(inputs, outputs, config.biases.mlp, weights.pp(name));
        Ok(Self {
            attention_norm: rms_norm(width, epsilon, weights.pp("input_layernorm"))?,
            attention: Attention::new(config, &weights.pp("self_attn"))?,
            mlp_norm: rms_norm(width, epsilon, weights.pp("post_attention_layernorm"))?,
            gate: linear(width, hidden, "mlp.gate_proj")?,
            up: linear(width, hidden, "mlp.up_proj")?,
            down: linear(hidden, width, "mlp.down_proj")?,
        })
    }

    fn forward(&self, hidden: &Tensor, index: usize, pass: &Pass<'_>) -> Result<Tensor> {
        let hidden = (hidden
            + self.attention.forward(&self.attention_norm.forward(hidden)?, index, pass)?)?;
        let normed = self.mlp_norm.forward(&hidden)?;
        let gated = (self.gate.forward(&normed)?.silu()? * self.up.forward(&normed)?)?;
        hidden + self.down.forward(&gated)?
    }
}

impl Attention {
    fn new(config: &Config, weights: &VarBuilder<'_>) -> Result<Self> {
        let Config { width, heads, key_heads, head_size, epsilon, biases, .. } = *config;
        let input = |heads, name| {
            linear_b(width, heads * head_size, biases.attention_inputs, weights.pp(name))
        };
        let norm = |name| rms_norm(head_size, epsilon, weights.pp(name));
        Ok(Self {
            query: input(heads, "q_proj")?,
            key: input(key_heads, "k_proj")?,
            value: input(key_heads, "v_proj")?,
            output: linear_b(
                heads * head_size,
                width,
                biases.attention_output,
                weights.pp("o_proj"),
            )?,
            head_norms: if config.has_head_norms {
                Some([norm("q_norm")?, norm("k_norm")?])
            } else {
                None
            },
        })
    }

    fn forward(&self, hidden: &Tensor, index: usize, pass: &Pass<'_>) -> Result<Tensor> {
        let (batch, width, _) = hidden.dims3()?;
        let Config { heads, key_heads, head_size, .. } = *pass.config;
        let project =
            |linear: &Linear| linear.forward(hidden)?.reshape((batch, width, (), head_size));
        let (mut queries, mut keys) = (project(&self.query)?, project(&self.key)?);
        if let Some([query_norm, key_norm]) = &self.head_norms {
            (queries, keys) = (query_norm.forward(&queries)?, key_norm.forward(&keys)?);
        }
        let (keys, values) =
            pass.cache.append(index, &pass.angles.rotate(&keys)?, &project(&self.value)?)?;

        // The heads of queries that share a head of keys become rows of one product.
        let queries = pass.angles.rotate(&queries)?.transpose(1, 2)?.reshape((
            batch,
            key_heads,
            (),
            head_size,
        ))?;
        let precise = |tensor: Tensor| tensor.to_dtype(DType::F32);
        let scores = (precise(queries)?.matmul(&precise(keys)?.t()?)? / (head_size as f64).sqrt())?;
        let mixed = softmax_last_dim(&(scores + &pass.mask)?)?.matmul(&precise(values)?)?;
        let mixed = mixed.to_dtype(hidden.dtype())?.reshape((batch, heads, width, head_size))?;
        self.output.forward(&mixed.transpose(1, 2)?.reshape((batch, width, ()))?)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Model({} layers of {} on {:?})",
            self.config.layers,
            self.config.width,
            self.device()
        )
    }
}
